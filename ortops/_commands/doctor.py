"""`ortops doctor`."""

import argparse

SUMMARY = "check the installation and name its faults"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    from ortops._runtime.doctor import doctor

    return doctor()
