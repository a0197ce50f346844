"""Joins a large table to one that fits in memory, with no shuffle.

podfold run examples/map_side_join.py -i examples/data/shop/orders.csv -o out \
    --file examples/data/shop/customers.csv
"""

import csv
from pathlib import Path


class JoinMapper:
    def __init__(self):
        with Path("customers.csv").open(encoding="utf-8", newline="") as file:
            self.names = {row["customer"]: row["name"] for row in csv.DictReader(file)}

    def __call__(self, offset, order):
        if order["customer"] in self.names:
            yield order["order"], {"name": self.names[order["customer"]], "amount": float(order["amount"])}


mapper = JoinMapper
