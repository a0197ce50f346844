"""k-means, from CSV with the columns x and y. Each iteration reads the input again.

podfold run examples/kmeans.py -i examples/data/points.csv -o out -p k=3
"""

import math

from podfold import Max, Mean, Step, task

MAX_ITERATIONS = 20
CONVERGENCE_TOLERANCE = 1e-6


def create_distance_mapper(centroids):
    def mapper(offset, row):
        point = float(row["x"]), float(row["y"])
        yield None, (min((math.dist(centroid, point) for centroid in centroids.values()), default=0), point)

    return mapper


def create_assignment_mapper(centroids):
    def mapper(offset, row):
        point = float(row["x"]), float(row["y"])
        yield min(centroids, key=lambda cluster: math.dist(centroids[cluster], point)), point

    return mapper


def steps():
    centroids = {}
    # Farthest-first initialization: each centroid is the point farthest from the previous centroids.
    for cluster in range(int(task.params.get("k", 3))):
        farthest = yield Step(create_distance_mapper(centroids), Max(), inputs=task.inputs, partitions=1)
        for _, (_, point) in farthest.pairs():
            centroids[cluster] = point
    for _ in range(MAX_ITERATIONS):
        means = yield Step(create_assignment_mapper(centroids), Mean(), inputs=task.inputs, partitions=1)
        previous, centroids = centroids, dict(means.pairs())
        if all(
            math.dist(previous[cluster], centroid) < CONVERGENCE_TOLERANCE
            for cluster, centroid in centroids.items()
        ):
            return
