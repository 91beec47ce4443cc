"""The suite on every supported Python: `nox`, or `nox -s tests-3.12` for one."""

import nox

# From the oldest torch that we claim to the newest. 2.9 and 2.13 are those of the images.
TORCH = {"3.10": "2.4.0", "3.11": "2.13.0", "3.12": "2.9.0", "3.13": "2.14.1", "3.14": "2.16.0", "3.15": "2.16.0"}
# The oldest Python also gets the lowest bounds of setup.cfg.
OLDEST = ["cloudpickle==3.1.0", "psutil==6.0.0", "wrapt==1.16.0", "xxhash==3.2.0"]


@nox.session(python=list(TORCH))
def tests(session: nox.Session) -> None:
    session.install(f"torch=={TORCH[str(session.python)]}", *(OLDEST if session.python == "3.10" else ()))
    session.install("--editable", ".[test]")
    session.run("python", "-m", "pytest", "-m", "", *(session.posargs or ["-n", "2"]))
