"""The jobs in PySpark. One process runs and times each `[job, input, output]` line of stdin."""

import csv
import io
import json
import os
import sys
import time
from operator import add

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql


def save_pairs(pairs, output_directory):
    pairs.map(lambda pair: f"{pair[0]}\t{pair[1]}").saveAsTextFile(output_directory)


def count_words(spark, directory, output_directory):
    lines = spark.sparkContext.textFile(directory)
    save_pairs(lines.flatMap(str.split).map(lambda word: (word, 1)).reduceByKey(add), output_directory)


def count_words_dataframe(spark, directory, output_directory):
    word_rows = spark.read.text(directory).select(sql.explode(sql.split("value", " ")).alias("word"))
    word_rows.groupBy("word").count().write.csv(output_directory, sep="\t")


def build_index(spark, directory, output_directory):
    def emit_postings(line):
        number, text = line.split("\t")
        document = int(number)
        return [(word, document) for word in set(text.split())]

    save_pairs(
        spark.sparkContext.textFile(directory).flatMap(emit_postings).groupByKey().mapValues(sorted),
        output_directory,
    )


def sum_bytes_by_user(events, output_directory):
    save_pairs(
        events.map(lambda event: (event["user"], int(event["bytes"]))).reduceByKey(add), output_directory
    )


def sum_jsonl(spark, directory, output_directory):
    sum_bytes_by_user(spark.sparkContext.textFile(directory).map(json.loads), output_directory)


def sum_csv(spark, directory, output_directory):
    files = spark.sparkContext.wholeTextFiles(directory).values()
    sum_bytes_by_user(files.flatMap(lambda text: csv.DictReader(io.StringIO(text))), output_directory)


def sum_parquet(spark, directory, output_directory):
    sum_bytes_by_user(spark.read.parquet(directory).rdd, output_directory)


def sort_records(spark, directory, output_directory):
    save_pairs(
        spark.sparkContext.textFile(directory).map(lambda line: (line[:10], line[11:])).sortByKey(),
        output_directory,
    )


def join_orders(spark, directory, output_directory):
    def read_keyed_records(name):
        records = spark.sparkContext.textFile(f"{directory}/{name}.jsonl").map(json.loads)
        return records.keyBy(lambda record: (record["region"], record["product"]))

    def format_order(order, product):
        return order["order"], f"{product['name']}\t{order['quantity'] * product['price']}"

    save_pairs(
        read_keyed_records("orders")
        .join(read_keyed_records("products"))
        .values()
        .map(lambda pair: format_order(*pair)),
        output_directory,
    )


def compute_pagerank(spark, directory, output_directory):
    def parse_links(line):
        page, *links = map(int, line.split())
        return page, links

    # `links` and `ranks` are co-partitioned, so the join needs no shuffle.
    partitions = spark.sparkContext.defaultParallelism
    links = spark.sparkContext.textFile(directory).map(parse_links).partitionBy(partitions).cache()
    ranks = links.mapValues(lambda _: 1.0)
    for _ in range(10):
        contributions = (
            links.join(ranks, partitions)
            .values()
            .flatMap(lambda node: [(target, node[1] / len(node[0])) for target in node[0]])
        )
        ranks = contributions.reduceByKey(add, partitions).mapValues(lambda total: 0.15 + 0.85 * total)
    save_pairs(ranks, output_directory)


if __name__ == "__main__":
    session = (
        SparkSession.builder.master(f"local[{os.process_cpu_count()}]")
        .config("spark.driver.memory", "4g")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.sql.shuffle.partitions", os.process_cpu_count())
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    for request in sys.stdin:
        job, *paths = json.loads(request)
        started = time.perf_counter()
        globals()[job](session, *paths)
        print(time.perf_counter() - started, flush=True)
    session.stop()
