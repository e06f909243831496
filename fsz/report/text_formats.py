"""Markdown and CSV. In each, users' text stays text."""

import re

from fsz.report.contents import Contents
from fsz.report.opening import opening_table
from fsz.report.spreadsheet import as_csv
from fsz.report.tables import Table, Text, notes_of, record, tables_of
from fsz.results.overview import Overview


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown_table(table: Table) -> list[str]:
    def cell(text: Text) -> str:
        main = f"**{_markdown(text.main)}**" if text.bold else _markdown(text.main)
        return f"{main}<br><sub>{_markdown(text.below)}</sub>" if text.below else main

    rule = [":--"] + ["--:"] * (len(table.header) - 1)
    rows = [map(_markdown, table.flat_header), rule, *(map(cell, row) for row in table.rows)]
    return [*(f"| {' | '.join(row)} |" for row in rows), "", _markdown(table.caption)]


def markdown(contents: Contents) -> str:
    lines = [f"# {_markdown(contents.title)}"]
    if opening := contents.opening:
        lines += ["", *_markdown_table(opening)]
    for section in contents.sections:
        lines += ["", f"## {_markdown(section.title)}"]
        for table in tables_of(section):
            lines += ["", f"### {table.title}", "", *_markdown_table(table)]
        lines += ["", *(f"- {_markdown(note)}" for note in notes_of(section))]
    return "\n".join(lines).rstrip() + "\n"


def markdown_table(contents: Contents) -> str:
    table = opening_table(Overview.of(contents.sections), ranked=False)
    return "\n".join(_markdown_table(table)) + "\n"


def comma_separated(contents: Contents) -> str:
    overview = Overview.of(contents.sections)
    records = []
    for section in contents.sections:
        counts = any(section is each for each in overview.sections)
        means, ranks = (overview.means, overview.ranks) if counts else ({}, {})
        for row, column, cell in section.cells():
            summary = {"mean_accuracy": means.get(row), "mean_rank": ranks.get(row)}
            records.append(record(section, row, column, cell) | summary)
    return as_csv(records)
