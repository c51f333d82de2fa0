"""What stands between a model call and its provider: limits, outages, replicas, retries and cost.

`pool.py` has a worker's `Endpoint` for each model and its `Account` for each run, and keeps both in step with the
fleet. Each seat and judge gets a `Caller`, which waits for a turn in the endpoint's `queue.py` before each request, and
counts the request's cost afterwards. After a failure, `retries.py` decides what happens, and asks `outages.py` who is
at fault.
"""
