"""`register`, and plug-ins that call it once their library matters."""

from harness import in_rank

import spawnsafe


def test_subclasses_are_included_on_request():
    class Link:
        def __init__(self, address):
            self.address, self.stream = address, (n for n in ())

    class Secure(Link):
        pass

    spawnsafe.register(Link, lambda link: (type(link), (link.address,)))
    assert spawnsafe.check(print, (Secure("a"),), load=False).culprits
    spawnsafe.register(Link, lambda link: (type(link), (link.address,)), subclasses=True)
    assert in_rank(lambda link: (type(link).__name__, link.address), Secure("a")) == ("Secure", "a")
    # No instance is sent here, and the rank still needs the reducer for its result.
    assert in_rank(lambda: Secure("b")).address == "b"


def test_plugins_load_when_their_library_is_met(programs):
    for name in ("alpha", "beta", "gamma", "delta"):
        programs.write(f"{name}.py", "class Link:\n    def __reduce__(self): return str, ('by itself',)")
    programs.write(
        "support.py",
        """
        import spawnsafe

        def alpha():
            import alpha
            spawnsafe.register(alpha.Link, lambda link: (str, ("by the plug-in",)))

        def beta():
            raise RuntimeError("out of date")

        def gamma():
            import gamma
            spawnsafe.register(gamma.Link, lambda link: (str, ("by the plug-in",)))

        def delta():
            import delta
        """,
    )
    programs.write("support-1.dist-info/METADATA", "Name: support\nVersion: 1")
    entries = "".join(f"{name} = support:{name}\n" for name in ("alpha", "beta", "gamma", "delta"))
    programs.write("support-1.dist-info/entry_points.txt", f"[spawnsafe.plugins]\n{entries}")
    outcome = programs.script(
        """
        import sys
        import alpha, beta, gamma, spawnsafe

        def work(rank, *links):
            return *links, alpha.Link()

        if __name__ == "__main__":
            spawnsafe.register(gamma.Link, lambda link: (str, ("by the user",)))
            (seen,) = spawnsafe.run(work, (alpha.Link(), beta.Link(), gamma.Link()))
            assert seen == ("by the plug-in", "by itself", "by the user", "by the plug-in"), seen
            assert not {"delta", "sqlite3", "h5py", "lmdb", "wrapt"} & set(sys.modules)
        """
    )
    assert "support:beta" in outcome.err and "RuntimeError: out of date" in outcome.err
