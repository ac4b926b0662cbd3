//! The table of a cluster's checkup: a row for each port, the failing ones first. Nodes are counted, so any number fit.

use std::{cmp::Reverse, collections::BTreeMap};

use anstyle::{AnsiColor, Style};
use model::{
    check::State,
    text::{self, printable},
};
use output::story::Look;

use super::grid::{Cell, Grid, PortId};

/// The healthy ports get rows only if there are no more than these in all.
const MAX_ROWS: usize = 12;
/// Also in a pipe, where nothing else is wrapped.
const MAX_WIDTH: usize = 120;
const GAP: usize = 2;
const HEADINGS: [&str; 5] = ["PORT", "SERVICE", "STATE", "NODES", "AT FAULT"];
/// The columns that may be cut, and down to what.
const FLEXIBLE: [usize; 2] = [1, 4];
const LEAST: usize = 8;

struct Row {
    state: State,
    /// How many nodes have that state.
    nodes: usize,
    words: [String; 5],
}

pub fn ports(grid: &Grid, look: Look) -> String {
    let mut ports = BTreeMap::<PortId, Vec<usize>>::new();
    grid.cells.iter().enumerate().for_each(|(index, cell)| ports.entry(cell.port_id()).or_default().push(index));
    let mut rows: Vec<_> = ports.values().filter_map(|cells| row(grid, cells)).collect();
    rows.sort_by_key(|row| Reverse((row.state, row.nodes * usize::from(row.state != State::Ok))));
    let unwell = rows.iter().filter(|row| row.state != State::Ok).count();
    let folded = if rows.len() > MAX_ROWS { rows.split_off(unwell.min(MAX_ROWS)) } else { Vec::new() };
    let rest = [State::Critical, State::Unknown, State::Warning, State::Ok].into_iter().filter_map(|state| {
        let count = folded.iter().filter(|row| row.state == state).count();
        let noun = if rows.is_empty() { "port" } else { "more port" };
        (count > 0).then(|| format!("{}: {}\n", text::count(count, noun), word(state).0))
    });
    let widths = widths(&rows, look.width.min(MAX_WIDTH));
    let line = |words: [&str; 5], style: Style| {
        let entry = |column: usize| {
            let words = cut(words[column], widths[column]);
            let padding = " ".repeat(widths[column] + GAP - words.chars().count());
            look.paint(if column == 2 { style } else { Style::new() }, &words) + &padding
        };
        (0..HEADINGS.len()).filter(|it| widths[*it] > 0).map(entry).collect::<String>().trim_end().to_owned() + "\n"
    };
    let lines = rows.iter().map(|row| line(row.words.each_ref().map(String::as_str), word(row.state).1.on_default()));
    rows.first().map(|_| line(HEADINGS, Style::new())).into_iter().chain(lines).chain(rest).collect()
}

fn row(grid: &Grid, indices: &[usize]) -> Option<Row> {
    let cells: Vec<&Cell> = indices.iter().map(|index| &grid.cells[*index]).collect();
    let state = cells.iter().map(|cell| cell.verdict.state).max()?;
    let is_tried = |cell: &Cell| state != State::Ok || !cell.tries.is_empty() || !cell.endpoints.is_empty();
    let nodes = cells.iter().filter(|cell| cell.verdict.state == state && is_tried(cell)).count();
    let blames = grid.blames.iter().filter(|blame| indices.iter().any(|index| blame.cells.contains(index)));
    let culprits: Vec<_> = blames.map(|blame| blame.culprit.brief()).collect();
    let words = [
        cells[0].port.to_string(),
        cells.iter().find_map(|cell| cell.service.as_ref()).map(ToString::to_string).unwrap_or_default(),
        if nodes == 0 { "skipped" } else { word(state).0 }.into(),
        format!("{nodes} of {}", cells.len()),
        if culprits.is_empty() { String::new() } else { text::list(culprits) },
    ];
    Some(Row { state, nodes, words: words.map(|words| printable(&words).into_owned()) })
}

fn word(state: State) -> (&'static str, AnsiColor) {
    match state {
        State::Ok => ("ok", AnsiColor::Green),
        State::Warning => ("warning", AnsiColor::Yellow),
        State::Unknown => ("unknown", AnsiColor::Yellow),
        State::Critical => ("failing", AnsiColor::Red),
    }
}

/// Zero for a column that is empty.
fn widths(rows: &[Row], room: usize) -> [usize; 5] {
    let mut widths: [usize; 5] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row.words[column].chars().count()).max().unwrap_or(0);
        if widest == 0 { 0 } else { widest.max(HEADINGS[column].len()).min(room) }
    });
    while widths.iter().filter(|width| **width > 0).map(|width| width + GAP).sum::<usize>() > room + GAP {
        let Some(widest) = FLEXIBLE.into_iter().filter(|it| widths[*it] > LEAST).max_by_key(|it| widths[*it]) else {
            break;
        };
        widths[widest] -= 1;
    }
    widths
}

/// Names differ at either end, so the middle goes.
fn cut(words: &str, width: usize) -> String {
    let letters: Vec<char> = words.chars().collect();
    if letters.len() <= width {
        return words.into();
    }
    let (head, tail) = (&letters[..width / 2], &letters[letters.len() - (width - 1) / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}
