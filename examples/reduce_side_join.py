"""Joins two large tables: adds the customer's name to each order.

podfold run examples/reduce_side_join.py -i examples/data/shop -o out
"""

CUSTOMER, ORDER = 0, 1


def mapper(offset, row):
    if "order" in row:
        yield row["customer"], (ORDER, row["order"], float(row["amount"]))
    else:
        yield row["customer"], (CUSTOMER, row["name"])


# The customer row sorts before the orders, so the reducer does not have to buffer them.
sort_values = True


def reducer(customer, rows):
    name = None
    for table, *fields in rows:
        if table == CUSTOMER:
            (name,) = fields
        elif name is not None:
            order, amount = fields
            yield order, {"name": name, "amount": amount}
