"""Three defects that an inference engine shipped, and their fixes, each rebuilt as a small branch.

`checks` must point out what the review of each change missed, without help from a language model.
"""

STEPS = ["analyse", "proof"]
CONFIG = """\
class Config:
    def __init__(self, role, seqs, drafts=0):
        self.role, self.seqs, self.drafts = role, seqs, drafts

    def step_tokens(self):
        return self.seqs if self.role == "decode" else 2048
"""
LINEAR = """\
from paddle import nn

class Column(nn.Layer):
    def __init__(self, rank, ranks, kv_heads):
        self.rank, self.ranks, self.kv_heads = rank, ranks, kv_heads

class QKV(Column):
    def _get_kv_shard_id(self):
        return self.rank // (self.ranks // self.kv_heads)

class QKVGate(Column):
    def shard(self):
        return self.rank
"""
LAYER = "class Layer:\n    def __getattr__(self, name):\n        raise AttributeError(name)\n"
BACKEND = """\
class Backend:
    windows = (0, 1)

    def cache_width(self):
        if self.windows[self.layer_id]:
            return 656
        return 576
"""


def start_project(repo, source, class_name, test_body):
    """Commit a project with one module, and one test that imports a class from it."""
    test = f"from serving.part import {class_name}\n\ndef test_old():\n    {test_body}\n"
    return repo.start({"serving/__init__.py": "", "serving/part.py": source, "tests/test_part.py": test})


def add_test(repo, test_body):
    return repo.append("tests/test_part.py", f"\ndef test_new():\n    {test_body}\n")


def headlines(result):
    """Return the rule, the line and the start of the message of each `proof-` and `code-` finding."""
    findings = result.findings("proof-") + result.findings("code-")
    return [(finding["rule"], finding["line"], finding["message"].partition(":")[0]) for finding in findings]


def test_the_budget_fix_is_covered_but_no_test_notices(repo):
    start_project(repo, CONFIG, "Config", "assert Config('decode', 2).step_tokens() == 2")
    fixed = CONFIG.replace("self.seqs if", "self.seqs * (self.drafts + 1) if")
    repo.commit({"serving/part.py": fixed}, "[Cherry-Pick][BugFix] Fix the decode node's budget(#7756)")
    result = repo.review(STEPS)
    assert result["coverage"]["patch"]["percent"] == 100
    assert headlines(result) == [("proof-unnoticed", 6, "The tests reach this fix, but do not notice it")]
    assert headlines(add_test(repo, "assert Config('decode', 2, 1).step_tokens() == 4").review(STEPS)) == []


def test_the_shard_defect_is_a_missing_method_and_its_fix_has_no_regression_test(repo, tmp_path, monkeypatch):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/__init__.py").touch()
    (tmp_path / "paddle/nn.py").write_text(LAYER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    start_project(repo, LINEAR, "QKVGate", "assert QKVGate(1, 2, 4).shard() == 1")
    replicated = "        if self.kv_heads < self.ranks:\n            return self._get_kv_shard_id()\n"
    defect = LINEAR.replace("    def shard(self):\n", "    def shard(self):\n" + replicated)
    repo.commit({"serving/part.py": defect}, "[Feature] Replicate KV heads")
    assert headlines(repo.analyse()) == [("code-undefined", 14, "Missing method")]

    repo.git("branch", "-f", "main")
    repo.append(
        "serving/part.py", "\n    def _get_kv_shard_id(self):\n        return self.rank * self.kv_heads // self.ranks\n"
    )
    repo.commit(message="[BugFix]fix missing kv shard helper in QKVGate")
    result = repo.review(STEPS)
    assert headlines(result) == [("proof-unnoticed", 18, "No test notices this fix")]
    assert "no test runs the changed code" in result.findings("proof-")[0]["message"]
    assert headlines(add_test(repo, "assert QKVGate(3, 8, 4).shard() == 1").review(STEPS)) == []


def test_the_getattr_fix_is_a_silent_fallback_at_its_line(repo):
    start_project(repo, BACKEND, "Backend", "(it := Backend()).layer_id = 1; assert it.cache_width() == 656")
    fallback = 'layer = getattr(self, "layer_id", None)\n        if layer is not None and self.windows[layer]'
    repo.commit({"serving/part.py": BACKEND.replace("if self.windows[self.layer_id]", fallback)}, "Fix MLA cache shape")
    silent = ("code-fallback", 5, "Silent fallback")
    unnoticed = ("proof-unnoticed", 5, "The tests reach this fix, but do not notice it")
    assert headlines(repo.review(STEPS)) == [unnoticed, silent]
    assert headlines(add_test(repo, "assert Backend().cache_width()").review(STEPS)) == [silent]
