"""`helm test`: wait until the test job is refused for its missing input."""

import sys
import time

from kubernetes import client, config

# Allows for an image pull, but is below Helm's 300 s timeout, so that the job's status is printed.
TIMEOUT_SECONDS = 240

namespace, name, missing_input = sys.argv[1:]
config.load_incluster_config()
api = client.CustomObjectsApi()
for _ in range(TIMEOUT_SECONDS):
    status = api.get_namespaced_custom_object("podfold.dev", "v1", namespace, "mapreducejobs", name)["status"]
    if status.get("phase") == "Failed":
        break
    time.sleep(1)
if missing_input not in status.get("message", ""):
    sys.exit(f"The test job's coordinator did not report the missing input. Job status: {status}")
print("The operator started the test job's pods and reached its coordinator.")
