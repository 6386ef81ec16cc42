"""tcc, a compiler for network-traffic classifiers.

    build = tcc.build("session-cnn", data="captures", target="nucleo-f401re")
    verdicts = tcc.classify(build, "new.pcap")

Each name is imported on first use, so `import tcc` loads nothing.
"""

TYPE_CHECKING = False  # type checkers take it as true, and `typing` is slow to import

if TYPE_CHECKING:
    from tcc.api.build import build, tune
    from tcc.api.data import Split, audit, split
    from tcc.api.evaluation import Evaluation, compare, evaluate
    from tcc.api.inference import classify, classify_files, open_build, probabilities
    from tcc.api.search import pick, search
    from tcc.api.spec import Checked, Spec, analyze, check, load
    from tcc.api.validation import validate
    from tcc.compiler.evaluation.comparison import Comparison
    from tcc.compiler.evaluation.runs import Validation
    from tcc.dsl.diagnostic import SpecError
    from tcc.pipeline.analyze import Analysis
    from tcc.pipeline.builds import Build
    from tcc.pipeline.search import Search
    from tcc.runtime.errors import TccError
    from tcc.runtime.inference.verdicts import Verdicts
else:
    _NAMES_BY_MODULE = {
        "api.build": "build tune",
        "api.data": "Split audit split",
        "api.evaluation": "Evaluation compare evaluate",
        "api.inference": "classify classify_files open_build probabilities",
        "api.search": "pick search",
        "api.spec": "Checked Spec analyze check load",
        "api.validation": "validate",
        "compiler.evaluation.comparison": "Comparison",
        "compiler.evaluation.runs": "Validation",
        "dsl.diagnostic": "SpecError",
        "pipeline.analyze": "Analysis",
        "pipeline.builds": "Build",
        "pipeline.search": "Search",
        "runtime.errors": "TccError",
        "runtime.inference.verdicts": "Verdicts",
    }

    def __getattr__(name):
        from importlib import import_module

        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"tcc.{module}"), name))
        raise AttributeError(f"module 'tcc' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Analysis",
    "Build",
    "Checked",
    "Comparison",
    "Evaluation",
    "Search",
    "Spec",
    "SpecError",
    "Split",
    "TccError",
    "Validation",
    "Verdicts",
    "analyze",
    "audit",
    "build",
    "check",
    "classify",
    "classify_files",
    "compare",
    "evaluate",
    "load",
    "open_build",
    "pick",
    "probabilities",
    "search",
    "split",
    "tune",
    "validate",
]
