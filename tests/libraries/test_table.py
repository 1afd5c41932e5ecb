"""The table in docs/ecosystem.md says what the cases say."""

from tests import support
from tests.libraries.cases import CASES

COLUMNS = {
    "same batches": "Same batches",
    "no stall": "No stall",
    "placement": "Placement",
    "measured": "`run`",
    "tuned": "`run --tune`",
    "decode cache": "`DecodeCache`",
    "cache": "`CachedDataset`",
}


def cell(cases, check):
    cases = [case for case in cases if check in case.checks]
    if any(getattr(case, "placement", True) is None for case in cases):
        return "refused"
    if check != "placement":
        return "" if not cases else "**no**" if any(check in case.faults for case in cases) else "yes"
    failing = {case.placement for case in cases if check in case.faults}
    placements = dict.fromkeys(case.placement for case in cases)
    return ", ".join(f"**not {each.value}**" if each in failing else each.value for each in placements)


def table():
    rows = [["Code", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    for row in dict.fromkeys(case.row for case in CASES):
        cases = [case for case in CASES if case.row == row]
        rows.append([row, *(cell(cases, check) for check in COLUMNS)])
    return "\n".join(f"| {' | '.join(row)} |".replace("  ", " ") for row in rows)


def test_the_docs_have_this_table():
    page = (support.ROOT / "docs/ecosystem.md").read_text()
    assert f"\n\n{table()}\n\n" in page, f"docs/ecosystem.md should have this table:\n\n{table()}"


def test_each_fault_belongs_to_a_check_of_its_case():
    assert not [(case.name, check) for case in CASES for check in case.faults if check not in case.checks]


def test_no_two_cases_share_a_run():
    names = [(type(case), case.name, loop) for case in CASES for loop in getattr(case, "loops", [None])]
    assert len(names) == len(set(names))
