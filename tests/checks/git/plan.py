"""Shows the tests what `checks` takes the change to be."""


def changed_files(repo, *options):
    """Return the status, the number of added lines and the number of removed lines of each file in `checks plan`."""
    result = repo.checks("plan", *options)
    files = {}
    for file, scope in zip(result["files"], result["scope"], strict=True):
        files[file["path"]] = (file["status"], scope["added"], scope["removed"])
    return files
