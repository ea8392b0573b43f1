"""`checks serve`: the bot as a webhook server.

`app.py` receives GitHub's events and adds them to the queue in `refresh_queue.py`. The threads in `workers.py` take
them from that queue, and call `reconcile` to bring each pull request up to date, which is called a refresh.
"""
