//! What `check --all-nodes` says.

use std::{collections::BTreeSet, sync::Arc};

use model::{
    check::{State, Verdict},
    culprit::Culprit,
    facts::ObjectName,
    net::Address,
    net::Protocol,
    report::{NodeProblem, Pod, Report, Service},
    text,
};
use remote::{Member, Trouble};
use smol_str::SmolStr;

use super::{
    culprits::{self, Blame},
    difference::Difference,
    plugin::noun,
};

pub struct Grid {
    pub state: State,
    pub summary: String,
    /// Those whose agent took part.
    pub nodes: Vec<SmolStr>,
    pub absent: Vec<Absent>,
    pub limits: Vec<String>,
    pub cells: Vec<Cell>,
    /// The worst first.
    pub blames: Vec<Blame>,
    pub differences: Vec<Difference>,
}

/// A node that could not take part.
pub struct Absent {
    pub node: SmolStr,
    pub problem: NodeProblem,
    pub reason: String,
}

/// A NodePort, or one Service's own port.
pub type PortId = (u16, Option<ObjectName>);

/// One port on one node.
pub struct Cell {
    pub node: SmolStr,
    pub port: u16,
    pub service: Option<Service>,
    pub is_cluster_ip: bool,
    /// The worst of all below.
    pub verdict: Verdict,
    /// What the node has found without connecting.
    pub own: Vec<Verdict>,
    pub tries: Vec<Try>,
    /// The node's own connections straight to the port's endpoints.
    pub endpoints: Vec<Try>,
}

/// One connection.
pub struct Try {
    pub from: SmolStr,
    pub destination: Address,
    /// The endpoint's, if the connection went straight there.
    pub pod: Option<Pod>,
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
            .unwrap_or_else(|| Trouble::new(NodeProblem::Failed, "its agent cannot learn the Services"));
        Self { node: member.node.clone(), problem: trouble.problem, reason: trouble.words(&member.node) }
    }
}

impl Cell {
    pub fn service_name(&self) -> Option<ObjectName> {
        self.service.as_ref().map(|service| service.name.clone())
    }

    pub fn port_id(&self) -> PortId {
        (self.port, self.service_name().filter(|_| self.is_cluster_ip))
    }
}

impl Grid {
    pub fn new(
        protocol: Protocol,
        nodes: Vec<SmolStr>,
        absent: Vec<Absent>,
        cells: Vec<Cell>,
        limits: Vec<String>,
    ) -> Self {
        let blames = culprits::find(&cells, &absent);
        let worst = cells.iter().map(|cell| cell.verdict.state).max().unwrap_or(State::Ok);
        let mut summary = headline(protocol, worst, &cells, &blames, nodes.len());
        let unnamed = absent.iter().filter(|it| blames.iter().all(|blame| blame.culprit != Culprit::node(&it.node)));
        let unnamed: Vec<_> = unnamed.map(|it| format!("{} ({})", it.node, it.problem)).collect();
        if !unnamed.is_empty() {
            summary += &format!("; not traced: {}", text::list(unnamed));
        }
        let state = worst.max(if absent.is_empty() { State::Ok } else { State::Unknown });
        Self { state, summary, nodes, absent, limits, cells, blames, differences: Vec::new() }
    }
}

fn headline(protocol: Protocol, worst: State, cells: &[Cell], blames: &[Blame], traced: usize) -> String {
    let having =
        |state: Option<State>| cells.iter().filter(move |cell| state.is_none_or(|it| cell.verdict.state == it));
    let ports = |state| having(state).map(Cell::port_id).collect::<BTreeSet<_>>().len();
    let nodes = |state| having(state).map(|cell| &cell.node).collect::<BTreeSet<_>>();
    let all_ports = text::count(ports(None), &noun(protocol, cells.iter().any(|cell| cell.is_cluster_ip)));
    let all_nodes = text::count(nodes(None).len().max(traced), "node");
    let name = |blame: &Blame| match &blame.verdict.cause {
        Some(cause) => format!("{} ({})", blame.culprit, cause.code),
        None => blame.culprit.to_string(),
    };
    let culprits = || text::list(blames.iter().filter(|blame| blame.verdict.state == worst).map(name));
    match worst {
        State::Ok if cells.is_empty() => format!("there is no {} to check on {all_nodes}", noun(protocol, false)),
        State::Ok => format!("{all_ports} checked on {all_nodes}, none failing"),
        State::Warning => format!("at fault: {}; {} of {all_ports} with a warning", culprits(), ports(Some(worst))),
        State::Critical => format!("at fault: {}; {} of {all_ports} failing", culprits(), ports(Some(worst))),
        State::Unknown => {
            let unjudged = nodes(Some(worst));
            format!("{} of {all_nodes} not judged: {}", unjudged.len(), text::list(unjudged))
        }
    }
}
