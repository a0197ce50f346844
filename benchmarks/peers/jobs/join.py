def mapper(offset, record):
    yield (record["region"], record["product"]), record


def reducer(key, records):
    orders = []
    for record in records:
        if "order" in record:
            orders.append(record)
        else:
            product = record
    for order in orders:
        yield order["order"], f"{product['name']}\t{order['quantity'] * product['price']}"
