"""Lists the samples at a path: a folder, an archive or a table."""

from pathlib import Path

from fsz.data import tree
from fsz.data.reading import names
from fsz.data.reading.columns import rows_of
from fsz.data.reading.contents import Contents, contents_of
from fsz.data.reading.doubts import no_classes_error, refuse_doubtful
from fsz.data.reading.folders import Layout
from fsz.data.reading.label_tables import LabelTable, find_label_tables, merged_rows, say_more
from fsz.data.reading.listing import Listing
from fsz.data.reading.locating import Located, Locator
from fsz.data.reading.options import ReadingOptions
from fsz.data.reading.patterns import compile_pattern
from fsz.data.reading.table_files import TABLE_ENDINGS, is_table, read_table
from fsz.data.source import NOT_IMAGES, REDUNDANT_TABLES
from fsz.data.taxonomy import Parent
from fsz.errors import InputError, listed


def list_path(path: Path, options: ReadingOptions) -> Listing:
    listing = Listing(options)
    if path.is_dir() or tree.is_archive(path):
        contents = contents_of(path, listing.reading)
        if options.pattern:
            _add_by_pattern(listing, contents, options.pattern)
        else:
            _add_as_found(listing, contents)
        if not listing.samples:
            raise _nothing_found(contents)
        _leave_out_other_files(listing, contents)
    elif is_table(path.name):
        _add_lone_table(listing, path)
    else:
        kinds = ", ".join([".zip", ".tar", *TABLE_ENDINGS])
        raise InputError(f"'{path}' is not a folder, nor one of {kinds}. Save it as one of those.")
    listing.settle_lookalikes()
    return listing


def _add_lone_table(listing: Listing, path: Path) -> None:
    options, file = listing.options, tree.on_disk(path, path.parent)
    if options.pattern or options.table:
        raise InputError(
            f"dataset.pattern and dataset.table are for folders, and '{path}' is none."
        )
    table, locator = read_table(file), Locator.in_folder(options.images or path.parent)
    listing.add_rows(locator.locate(table, rows_of(table, options.columns)))
    listing.files.append(file)
    listing.reading.layout = "a table"


def _add_by_pattern(listing: Listing, contents: Contents, pattern: str) -> None:
    options, images = listing.options, contents.images
    if options.columns or options.images or options.table not in (None, "none"):
        raise InputError("dataset.pattern reads folders, and not tables. Leave out one option.")
    compiled = compile_pattern(pattern)
    matches = [compiled.fullmatch(file.name) for file in images]
    if not any(matches) and len({file.parts[0] for file in images}) == 1:
        # Zipping a folder adds its name above everything.
        matches = [compiled.fullmatch("/".join(file.parts[1:])) for file in images]
    if images and not any(matches):
        raise InputError(
            f"No image in '{contents.root}' fits the pattern '{pattern}'. Paths there look like "
            f"{images[0].name}."
        )
    for file, match in zip(images, matches, strict=True):
        about = match.groupdict() if match else {}
        if "split" in about:
            about["split"] = names.split_in(about["split"])[0]
        if about and all(about.values()):
            listing.add_file(file, **about)
        else:
            listing.reading.leave_out("images that do not fit the pattern", [file.name])
    if any(matches) and not listing.samples:
        raise InputError(f"In '{pattern}', {{split}} meets no name such as train, val or test.")
    listing.reading.layout = f"folders as {pattern}"


def _add_as_found(listing: Listing, contents: Contents) -> None:
    """Folders give the classes, and tables do where folders give none or less."""
    options, layout = listing.options, Layout(contents.images)
    tables, failures = find_label_tables(contents, layout, options)
    named = options.table not in (None, "none")
    needed = named or options.columns or options.images or len(layout.lineages) < 2
    if failures and (named or (needed and not tables)):
        raise failures[0]
    if tables and (needed or say_more(tables, contents, layout)):
        _add_tables(
            listing, merged_rows(tables, layout), any(r.split for t in tables for r, _ in t.rows)
        )
        listing.reading.layout = "labels from " + listed((table.file.name for table in tables), 3)
        unused = "images that no table lists"
    else:
        refuse_doubtful(layout)
        _add_folders(listing, contents, layout, tables)
        unused = "images in no class folder"
    listing.reading.notes += [f"A table went unused. {failure}" for failure in failures]
    used = {file.parts for file in listing.files}
    for file in (file for file in contents.images if file.parts not in used):
        beside = layout.place(file).outside
        listing.reading.leave_out(
            "images beside the split folders" if beside else unused, [file.name]
        )


def _add_tables(listing: Listing, tables: list[LabelTable], has_split_column: bool) -> None:
    rows: Located = []
    for table in tables:
        listing.files.append(table.file)
        if not table.rows:
            listing.reading.leave_out(REDUNDANT_TABLES, [table.file.name])
        elif any(row.label for row, _ in table.rows):
            rows += table.rows
        else:  # as in a competition's test set
            listing.reading.leave_out("rows without one label", [r.place for r, _ in table.rows])
    listing.add_rows(rows)
    if not has_split_column:
        listing.forget_a_lone_split()


def _add_folders(
    listing: Listing, contents: Contents, layout: Layout, tables: list[LabelTable]
) -> None:
    """The tables agree with the folders, and may label images that lie in no class folder."""
    ancestry = layout.ancestry()
    for file in contents.images:
        if lineage := layout.lineage(file):
            coarse, above = ancestry[lineage]
            split = layout.place(file).split
            listing.add_file(file, lineage[-1], coarse=coarse, split=split, above=above)
    parents = {lineage[-1]: parent for lineage, parent in ancestry.items()}
    adding = []
    for table in tables:
        rows: Located = [
            (row._replace(**parents.get(row.label, Parent())._asdict()), image)
            for row, image in table.images
            if not layout.lineage(image)
        ]
        if any(row.label and row.label not in parents for row, _ in rows):
            raise table.unused("gives other classes than the folders do")
        adding.append(LabelTable(table.file, rows))
    _add_tables(listing, merged_rows(adding, layout), has_split_column=False)
    listing.reading.layout = f"folders as {layout.in_words()}" if ancestry else ""


def _leave_out_other_files(listing: Listing, contents: Contents) -> None:
    """A folder beside the classes with no image in it is worth a word of its own."""
    used = {file.parts for file in listing.files}
    folders = {file.parts[:-1] for file in contents.images}
    with_images = {folder[:end] for folder in folders for end in range(len(folder) + 1)}
    around_classes = {folder[:-1] for folder in folders if folder}
    for file in (file for file in contents.others if file.parts not in used):
        lost = file.parts[:-1] not in with_images and file.parts[:-2] in around_classes
        reason = "files of a folder that holds no image that fsz reads" if lost else NOT_IMAGES
        listing.reading.leave_out(reason, [file.name])


def _nothing_found(contents: Contents) -> InputError:
    if contents.images:
        return no_classes_error(contents.root, [file.name for file in contents.images])
    packed = [file.path for file in contents.others if tree.is_archive(file.path)]
    advice = f"Name the archive '{packed[0]}'" if packed else "Lay them out as class/image"
    return InputError(f"There are no images in '{contents.root}'. {advice}.")
