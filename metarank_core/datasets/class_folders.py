"""Splits and classes from the folders that pictures are in."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from metarank_core.datasets import names
from metarank_core.datasets.dataset import SPLITS, Listing, some
from metarank_core.datasets.pictures import Entry, Picture
from metarank_core.errors import InputError

# Pictures by the folders that lead to them.
Tree = dict[tuple[str, ...], list[Entry]]


class NoClassFolders(InputError):
    """The folders give no labels, so a table must. `could_be_classes`: they will do if no table does."""

    def __init__(self, message: str, could_be_classes: bool = False) -> None:
        super().__init__(message)
        self.could_be_classes = could_be_classes


def read_class_folders(
    pictures: list[Entry], name: str, class_depth: int | None, *, has_tables: bool, classes: Collection[str] = ()
) -> Listing:
    """`classes` are those that a trained model knows. One of them alone is then a class, and no wrapper or split."""
    known = set(map(names.loosely, classes))
    folders = defaultdict(list)
    for entry in pictures:
        folders[entry.path.rpartition("/")[0]].append(entry)
    tree = {tuple(path.split("/")) if path else (): entries for path, entries in sorted(folders.items())}
    if set(tree) == {()} and names.loosely(name) in known:
        tree = {(name,): tree[()]}
    tree, loose = _unwrap(tree, known)
    tree = _with_splits_first(tree)
    branches = _branches(tree)
    are_classes = all(_is_class(folder, branch, known) for folder, branch in branches.items())
    split_of = {} if are_classes else _split_folders(branches, class_depth)

    listing = Listing()
    parts = [("train", tree)]
    if split_of:
        loose += tree.get((), [])
        parts = [(split, branches[folder]) for split in SPLITS for folder in split_of if split_of[folder] == split]
        for folder, branch in branches.items():
            if split_of.get(folder) not in SPLITS:
                reason = "unlabelled" if folder in split_of else "beside the split folders, in none of them"
                listing.leave_out(_paths(branch), reason)

    for split, part in parts:
        part, above = _unwrap(part, known)
        if set(part) == {()}:
            if split == "train" and not listing.splits and not (classes and len(parts) > 1):
                raise _no_classes(name, part[()])
            listing.leave_out(_paths({(): above + part[()]}), "unlabelled")
            continue
        loose += above + part.get((), [])
        part = {folder: entries for folder, entries in part.items() if folder}
        if has_tables and not listing.splits and all(names.is_container(folder[0]) for folder in part):
            raise NoClassFolders(f"The folders of {name} look like batches.", could_be_classes=True)
        for place, label in _labels(part, class_depth, listing).items():
            labelled = [Picture(path, label, size, etag) for path, size, etag in part[place]]
            listing.splits.setdefault(split, []).extend(labelled)
            if split == "train":
                known.add(names.loosely(label))
    if has_tables and len(loose) > len(pictures) / 2:
        raise NoClassFolders(f"Most pictures of {name} are in no class folder.", could_be_classes=True)
    listing.leave_out(sorted(entry.path for entry in loose), "outside the class folders")

    listing.layout = "with a folder for each class"
    read_as = [f"{folder!r} as {split}" for split in listing.splits for folder in split_of if split_of[folder] == split]
    listing.layout += f" in each split: {', '.join(read_as)}" if len(read_as) > 1 else ", all training data"
    listing.warnings = list(dict.fromkeys(listing.warnings))
    return listing


def name_empty_classes(listing: Listing, pictures: list[Entry], folders: Iterable[str]) -> None:
    """Warn of those `folders` that stand beside class folders and hold no picture."""
    labels = {each.path.rpartition("/")[0]: each.label for split in listing.splits.values() for each in split}
    beside = {
        parent for folder, label in labels.items() for parent, name in _steps(folder) if names.clean(name) == label
    }
    filled = {step for folder in {each.path.rpartition("/")[0] for each in pictures} for step in _steps(folder)}
    steps = {step for folder in set(folders) for step in _steps(folder)} - filled
    if empty := sorted(parent + name for parent, name in steps if parent in beside and name):
        listing.warnings.append(f"Class folders without pictures are left out: {some(empty, 10)}.")


def _steps(folder: str) -> list[tuple[str, str]]:
    """For `a/b`: ("", "a") and ("a/", "b")."""
    parts = folder.split("/")
    return [("".join(f"{part}/" for part in parts[:depth]), name) for depth, name in enumerate(parts)]


def _branches(tree: Tree) -> dict[str, Tree]:
    branches: dict[str, Tree] = defaultdict(dict)
    for folder, entries in tree.items():
        if folder:
            branches[folder[0]][folder[1:]] = entries
    return dict(branches)


def _unwrap(tree: Tree, classes: Collection[str] = ()) -> tuple[Tree, list[Entry]]:
    """Descend through lone folders that are none of `classes`. Also returns the pictures passed."""
    passed: list[Entry] = []
    while len(branches := _branches(tree)) == 1:
        ((folder, branch),) = branches.items()
        if _is_class(folder, branch, classes):
            break
        passed += tree.get((), [])
        tree = branch
    return tree, passed


def _is_class(folder: str, branch: Tree, classes: Collection[str]) -> bool:
    """A split called `train` may hold a class called `train`."""
    inner = (names.loosely(names.clean(each)) for each in _branches(branch) if each != folder)
    return names.loosely(names.clean(folder)) in classes and not any(each in classes for each in inner)


def _with_splits_first(tree: Tree) -> Tree:
    """Turn CLASS/SPLIT into SPLIT/CLASS."""
    inner = {names.split_named(folder[1]) if len(folder) > 1 else None for folder in tree if folder}
    if None in inner or len(inner) < 2 or all(map(names.split_named, _branches(tree))):
        return tree
    return {(*folder[1:2], *folder[:1], *folder[2:]): entries for folder, entries in tree.items()}


def _split_folders(branches: dict[str, Tree], class_depth: int | None) -> dict[str, str]:
    """The top folders that are splits. A `train` among `bus` and `car` is a class."""
    named = {folder: split for folder in branches if (split := names.split_named(folder))}
    if len(named) == len(branches) and len(set(named.values())) > 1:
        return named
    with_classes = [folder for folder in named if len(_branches(_unwrap(branches[folder])[0])) > 1]
    if not with_classes:
        # Without classes inside, only bare names are sure: `bullet_train` and `test_tube` are classes.
        bare = {split for folder, split in named.items() if names.is_bare_split(folder)}
        return named if len(bare) > 1 else {}
    if len(set(named.values())) > 1 or len(named) == len(branches):
        return named
    return named if class_depth is None and "train" in named.values() and len(branches) <= 3 else {}


def _labels(tree: Tree, class_depth: int | None, listing: Listing) -> dict[tuple[str, ...], str]:
    """The class of each folder."""
    levels = {}
    for folder in tree:
        first, *rest = (names.clean(part) or part for part in folder)
        while rest and (rest[-1] == first or names.is_container(rest[-1])) and class_depth is None:
            rest.pop()
        levels[folder] = (first, *rest)
    if class_depth is None:
        shallow, deep = (tree[pick(levels, key=lambda each: len(levels[each]))][0].path for pick in (min, max))
        depths = set(map(len, levels.values()))
        if len(depths) > 1:
            raise NoClassFolders(
                f"Class folders are at mixed depths, as {shallow!r} and {deep!r} are. Give --class-depth 1 "
                f"for the outer folders as classes, or --class-depth {max(depths)} for the inner ones."
            )
        if len(set(levels.values())) > len({level[0] for level in levels.values()}):
            listing.warnings.append(
                f"The outer folders are read as classes, with all that is in them, such as {deep!r}. "
                f"If the inner folders are the classes, give --class-depth {max(depths)}."
            )
    return {folder: level[: class_depth or 1][-1] for folder, level in levels.items()}


def _paths(tree: Tree) -> list[str]:
    return sorted(entry.path for entries in tree.values() for entry in entries)


def _no_classes(name: str, entries: list[Entry]) -> NoClassFolders:
    folder = entries[0].path.rpartition("/")[0] or name
    return NoClassFolders(
        f"{name} has only one class or no labels: its training pictures are all in the folder {folder!r}. "
        "Put at least two classes in a folder each, or give a table of files and labels with --labels. "
        r"For names such as cat.0.jpg or great_dane_12.jpg, give --label-by '^(.+?)[._-]?\d+\.'."
    )
