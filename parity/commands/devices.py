import argparse

from parity.engines.child import Child, native_package
from parity.reports.format import table


class _Host:
    def rows(self) -> list[tuple[str, ...]]:
        with native_package() as native:
            return [
                (d.name, d.kind, f"{d.free_bytes / 2**30:.1f}", f"{d.total_bytes / 2**30:.1f}", d.description)
                for d in native.devices()
            ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    with Child(_Host, timeout=600) as child:  # a driver can crash or hang as it starts
        rows = child.call("rows")
    print("\n".join(table([("name", "kind", "free GiB", "total GiB", "description"), *rows], "<<>><")))
    return 0
