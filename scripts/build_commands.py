"""The build step, named in setup.cfg, that puts the start-up files at the top of site-packages."""

from pathlib import Path

from setuptools.command.build_py import build_py

STARTUP = Path("spawnsafe/_optin/startup")


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is made of what lies in install_lib; build_lib is thrown away.
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for source in filter(Path.is_file, STARTUP.iterdir()):
            self.copy_file(str(source), str(Path(target, source.name)))
