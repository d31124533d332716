"""Printing a group's members, for ``tasks show``."""

from celery_workhorse.cli import output
from celery_workhorse.operations.tasks.canvas_groups import Group


def print_group(group: Group, as_json: bool) -> None:
    if as_json:
        output.print_json({"group": group})
        return
    output.print_fields([("group", group.id), *group.states.items()])
    output.print_line()
    output.print_table(("member", "task", "state"), group.members, empty="")
    if not group.is_whole:
        output.print_line("It has more members than these.")
    if not group.searched_all:
        output.print_line("Only a part of the queue was searched for members. Add --search-all for the rest.")
