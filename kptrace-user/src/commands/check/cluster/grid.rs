//! What `check --all-nodes` says.

use std::{collections::BTreeSet, sync::Arc};

use model::{
    check::{State, Verdict},
    net::Address,
    report::{NodeProblem, Report, Service},
    text,
};
use remote::{Member, Trouble};
use smol_str::SmolStr;

use super::difference::Difference;

pub struct Grid {
    pub state: State,
    pub summary: String,
    /// Those that were checked.
    pub nodes: Vec<SmolStr>,
    pub absent: Vec<Absent>,
    pub limits: Vec<String>,
    pub cells: Vec<Cell>,
    pub differences: Vec<Difference>,
}

/// A node that could not take part.
pub struct Absent {
    pub node: SmolStr,
    pub problem: NodeProblem,
    pub reason: String,
}

/// One NodePort on one node.
pub struct Cell {
    pub node: SmolStr,
    pub port: u16,
    pub service: Option<Service>,
    /// The worst of those of its tries.
    pub verdict: Verdict,
    pub tries: Vec<Try>,
}

/// One connection to it.
pub struct Try {
    pub from: SmolStr,
    pub destination: Address,
    /// Whether the node reported its part.
    pub is_traced: bool,
    pub verdict: Verdict,
    /// Whether the SYN is known to have been lost on its way to the node.
    pub never_met_node: bool,
    pub report: Option<Arc<Report>>,
}

impl Absent {
    pub fn of(member: &Member) -> Self {
        let trouble = member
            .trouble
            .clone()
            .unwrap_or_else(|| Trouble::new(NodeProblem::Failed, "it did not list its NodePorts"));
        Self { node: member.node.clone(), problem: trouble.problem, reason: trouble.words(&member.node) }
    }
}

impl Cell {
    /// "firewall-drop", with the node that it is about if that is another.
    pub fn cause_words(&self) -> Option<String> {
        let cause = self.verdict.cause.as_ref()?;
        let elsewhere = cause.node.as_ref().filter(|node| **node != self.node).map(|node| format!(" on {node}"));
        Some(format!("{}{}", cause.code, elsewhere.unwrap_or_default()))
    }
}

impl Grid {
    pub fn new(
        nodes: Vec<SmolStr>,
        absent: Vec<Absent>,
        cells: Vec<Cell>,
        differences: Vec<Difference>,
        limits: Vec<String>,
    ) -> Self {
        let worst = cells.iter().map(|cell| cell.verdict.state).max().unwrap_or(State::Ok);
        let mut named = BTreeSet::new();
        let affected = cells.iter().filter(|cell| cell.verdict.state == worst && named.insert(&cell.node));
        let name =
            |cell: &Cell| cell.cause_words().map_or(cell.node.to_string(), |cause| format!("{} ({cause})", cell.node));
        let names: Vec<_> = affected.map(name).collect();
        let ports = cells.iter().map(|cell| cell.port).collect::<BTreeSet<_>>().len();
        let (all, count, names) = (text::count(nodes.len(), "node"), names.len(), text::list(names));
        let mut summary = match worst {
            State::Ok if cells.is_empty() => format!("there is no TCP NodePort to check on {all}"),
            State::Ok => format!("{} checked on {all}, none failing", text::count(ports, "TCP NodePort")),
            State::Warning => format!("{count} of {all} with a warning: {names}"),
            State::Unknown => format!("{count} of {all} not judged: {names}"),
            State::Critical => format!("{count} of {all} failing: {names}"),
        };
        if !absent.is_empty() {
            summary += &format!(
                "; not checked: {}",
                text::list(absent.iter().map(|it| format!("{} ({})", it.node, it.problem)))
            );
        }
        let state = worst.max(if absent.is_empty() { State::Ok } else { State::Unknown });
        Self { state, summary, nodes, absent, limits, cells, differences }
    }
}
