//! Writes a cluster's checkup: a monitoring plugin's first line, the table of nodes by Service, and the details.

use std::collections::{BTreeMap, HashMap, HashSet};

use anstyle::{AnsiColor, Style};
use model::{
    check::State,
    report::Certainty,
    text::{self, printable},
};
use output::story::Look;
use smol_str::SmolStr;

use super::{
    difference::{Difference, Side},
    grid::{Cell, Grid},
};
use crate::commands::{
    check::plugin::{STATES, without_bars},
    ports::table::hanging,
};

/// Past this many nodes, those on which all is well share a row.
const MAX_ROWS: usize = 12;
const MAX_FINDINGS: usize = 8;
const MAX_LINES: usize = 6;
const MARGIN: &str = "         ";

type Column = Vec<(String, Style)>;

pub fn text(grid: &Grid, look: Look) -> String {
    let mut summary = without_bars(&format!("NODEPORTS {} - {}", grid.state, printable(&grid.summary))) + " |";
    let count = |state| grid.cells.iter().filter(|cell| cell.verdict.state == state).count();
    summary.extend(STATES.map(|state| format!(" {}={}", state.to_string().to_lowercase(), count(state))));
    let absent = grid.absent.iter().take(MAX_ROWS).map(|node| hanging("Absent   ", &node.reason, look.width));
    let limits = grid.limits.iter().take(MAX_ROWS).map(|limit| hanging("Limit    ", limit, look.width));
    let differences = grid.differences.iter().map(|it| difference(it, look));
    let parts = tables(grid, look)
        .into_iter()
        .chain(findings(grid, look))
        .chain(differences)
        .chain([absent.chain(limits).collect()]);
    let details: String = parts.filter(|part: &String| !part.is_empty()).map(|part| format!("\n{part}")).collect();
    format!("{summary}\n{}", without_bars(&details))
}

/// As many as it takes to fit every Service's column in the width.
fn tables(grid: &Grid, look: Look) -> Vec<String> {
    let unwell: HashSet<_> =
        grid.cells.iter().filter(|cell| cell.verdict.state != State::Ok).map(|cell| &cell.node).collect();
    let (shown, folded): (Vec<_>, Vec<_>) =
        grid.nodes.iter().partition(|node| grid.nodes.len() <= MAX_ROWS || unwell.contains(node));
    let mut ports = BTreeMap::<u16, HashMap<&SmolStr, &Cell>>::new();
    grid.cells.iter().for_each(|cell| _ = ports.entry(cell.port).or_default().insert(&cell.node, cell));
    let plain = |words: String| (printable(&words).into_owned(), Style::new());
    let others =
        (!folded.is_empty()).then(|| text::count(folded.len(), if shown.is_empty() { "node" } else { "other node" }));
    let names =
        [String::new(), "NODE".into()].into_iter().chain(shown.iter().map(ToString::to_string)).chain(others.clone());
    let first: Column = names.map(plain).collect();
    let width = |column: &Column| column.iter().map(|(words, _)| words.chars().count()).max().unwrap_or(0) + 2;
    let mut blocks: Vec<Vec<Column>> = Vec::new();
    for (port, cells) in &ports {
        let service = cells.values().filter_map(|cell| Some(cell.service.as_ref()?.to_string())).min();
        let column = [plain(service.unwrap_or_default()), plain(port.to_string())].into_iter();
        let column =
            column.chain(shown.iter().map(|node| cells.get(node).map_or(plain(String::new()), |cell| entry(cell))));
        let column: Column =
            column.chain(others.as_ref().map(|_| ("ok".into(), AnsiColor::Green.on_default()))).collect();
        match blocks.last_mut().filter(|block| block.iter().map(width).sum::<usize>() + width(&column) <= look.width) {
            Some(block) => block.push(column),
            None => blocks.push(vec![first.clone(), column]),
        }
    }
    let line = |block: &[Column], row: usize| {
        let entries = block.iter().map(|column| {
            let (words, style) = &column[row];
            look.paint(*style, words) + &" ".repeat(width(column) - words.chars().count())
        });
        entries.collect::<String>().trim_end().to_owned() + "\n"
    };
    blocks.iter().map(|block| (0..first.len()).map(|row| line(block, row)).collect()).collect()
}

fn entry(cell: &Cell) -> (String, Style) {
    let (word, colour) = match cell.verdict.state {
        State::Ok if cell.tries.is_empty() => ("no local pod", AnsiColor::Green),
        State::Ok => ("ok", AnsiColor::Green),
        State::Warning => ("warning", AnsiColor::Yellow),
        State::Unknown => ("unknown", AnsiColor::Yellow),
        State::Critical => ("failing", AnsiColor::Red),
    };
    (printable(&cell.cause_words().unwrap_or(word.into())).into_owned(), colour.on_default())
}

/// The first cell of each fault, the worst first, since one fault often takes many.
fn findings(grid: &Grid, look: Look) -> Vec<String> {
    let mut cells: Vec<_> = grid.cells.iter().filter(|cell| cell.verdict.state != State::Ok).collect();
    cells.sort_by_key(|cell| std::cmp::Reverse(cell.verdict.state));
    let mut seen = HashSet::new();
    cells.retain(|cell| {
        let cause = cell.verdict.cause.as_ref();
        seen.insert((
            cell.verdict.state.exit_status(),
            cause.map(|it| it.code),
            cause.and_then(|it| it.node.as_ref()).unwrap_or(&cell.node),
        ))
    });
    let finding = |cell: &&Cell| {
        let cause = cell.verdict.cause.as_ref();
        let code = cause
            .map(|it| format!(" [{}{}]", it.code, if it.certainty == Certainty::Inferred { ", inferred" } else { "" }));
        let words = format!("{}, port {}: {}{}", cell.node, cell.port, cell.verdict.summary, code.unwrap_or_default());
        let mut lines = hanging(&format!("{:9}", cell.verdict.state.to_string()), &words, look.width);
        if let Some(fix) = cause.map(|cause| &cause.fix) {
            lines += &hanging("Fix      ", &fix.summary, look.width);
            // A command is never wrapped or changed, so that it can be pasted. One with a bar is left to the JSON.
            lines.extend(
                fix.command.iter().filter(|it| !it.contains('|')).map(|it| format!("{MARGIN}  {}\n", printable(it))),
            );
        }
        lines
    };
    let rest = cells
        .len()
        .checked_sub(MAX_FINDINGS)
        .filter(|rest| *rest > 0)
        .map(|rest| format!("--output json has {rest} more.\n"));
    cells.iter().take(MAX_FINDINGS).map(finding).chain(rest).collect()
}

fn difference(difference: &Difference, look: Look) -> String {
    let (failing, working) = (&difference.failing, &difference.working);
    let column =
        [failing, working].map(|side| printable(&side.node).chars().count()).into_iter().max().unwrap_or(0) + 2;
    let margin = |side: &Side| format!("{MARGIN}  {:column$}", printable(&side.node));
    let (port, shared) = (difference.port, text::count(difference.shared_steps, "step"));
    let title = format!(
        "{} fails on port {port} and {} works. After {shared} alike, their paths part:",
        failing.node, working.node
    );
    let mut lines = hanging("Differs  ", &title, look.width);
    for side in [failing, working] {
        let place = side.place.as_ref().map(|place| format!("{place}  ")).unwrap_or_default();
        lines += &hanging(&margin(side), &format!("{place}{}", side.what), look.width);
    }
    let Some(differs) = &difference.differs else {
        return lines + &hanging(MARGIN, "Their rules and settings could not be read.", look.width);
    };
    if differs.is_empty() {
        lines += &hanging(MARGIN, "Nothing differs in the rules and settings that were compared there.", look.width);
    }
    for it in differs {
        let how =
            if it.is_order { "the same lines stand in another order, from these on" } else { "only one of them has" };
        lines += &hanging(MARGIN, &format!("In {}, {how}:", it.subject), look.width);
        for (side, only) in [(failing, &it.only_on_failing), (working, &it.only_on_working)] {
            let rest = (only.len() > MAX_LINES).then(|| format!("and {} more", only.len() - MAX_LINES));
            let shown = only.iter().take(MAX_LINES).chain(&rest);
            lines.extend(shown.map(|line| format!("{}{}\n", margin(side), printable(line))));
        }
    }
    lines
}
