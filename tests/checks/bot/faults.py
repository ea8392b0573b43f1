"""Builds functions for the local GitHub's `before_request` hook, which can fail a request or change the data first."""


def on_first_request(matches, action):
    """Return a hook that calls `action` just before the first request for which `matches` is true."""
    has_run = False

    def hook(request):
        nonlocal has_run
        if not has_run and matches(request):
            has_run = True
            action()

    return hook


def raising(error):
    """Return a function that raises `error`. It can serve as a hook or as the action of one."""

    def action(*_):
        raise error

    return action


def is_post_to(path_suffix):
    return lambda request: request.method == "POST" and request.path.endswith(path_suffix)
