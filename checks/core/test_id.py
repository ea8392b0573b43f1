"""The identifier of a test."""

SEPARATOR = "::"


class TestId(str):
    """A pytest node ID, such as `tests/test_a.py::TestPool::test_free[2]`, relative to the top of the repository.

    It may also name a whole file or folder. It is a `str`, so it can be compared with one and written to JSON.
    """

    __slots__ = ()
    __test__ = False  # pytest must not collect this class when a test module imports it

    @property
    def path(self) -> str:
        """The file or folder: `tests/test_a.py`."""
        return self.partition(SEPARATOR)[0]

    @property
    def name(self) -> str:
        """The part after the file, `TestPool::test_free[2]`, which is empty if the ID names a whole file."""
        return self.partition(SEPARATOR)[2]

    @property
    def function(self) -> "TestId":
        """The ID without its parameters: `tests/test_a.py::TestPool::test_free`."""
        path, separator, name = self.partition(SEPARATOR)
        return TestId(path + separator + name.partition("[")[0])

    def with_path(self, path: str) -> "TestId":
        """Return the ID of the same test with `path` in place of its file."""
        _, separator, name = self.partition(SEPARATOR)
        return TestId(path + separator + name)
