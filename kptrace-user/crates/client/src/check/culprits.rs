//! Finds the few things to mend behind all the connections that failed. It is pure.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use model::{
    check::{State, Verdict},
    culprit::{self, Answer, Culprit, Failure, Peer},
    report::{CauseCode, Certainty, Direction, Fix},
};
use smol_str::SmolStr;

use super::grid::{Absent, Cell, PortId, Try};

/// If so many connections to a node's port all fail, chance has not sent them all to a bad pod.
const TOO_MANY_FOR_CHANCE: usize = 8;

pub struct Blame {
    pub culprit: Culprit,
    /// The best told of its commonest cause, in the worst state of all.
    pub verdict: Verdict,
    pub fix: Fix,
    /// One for each of its other causes.
    pub others: Vec<Verdict>,
    /// The ports and nodes that fail through it, as places among the cells.
    pub cells: BTreeSet<usize>,
}

/// A connection that failed, or a fault that a node has found by itself.
struct Sign<'a> {
    cell: usize,
    failure: Failure,
    verdict: &'a Verdict,
    /// Whether it is only put down to a fault that other connections have shown.
    is_deduced: bool,
}

/// The worst first.
pub fn find(cells: &[Cell], absent: &[Absent]) -> Vec<Blame> {
    let signs = signs(cells, absent);
    let mut answers = HashSet::new();
    for cell in cells {
        let answered = cell.endpoints.iter().filter(|it| it.verdict.state == State::Ok);
        answers.extend(answered.map(|it| Answer { server: it.server(), service: cell.service_name() }));
    }
    let shared = culprit::shared(signs.iter().map(|sign| sign.failure.clone()), &answers);
    let mut groups = BTreeMap::<&Culprit, Vec<&Sign>>::new();
    signs.iter().for_each(|sign| groups.entry(&shared[&sign.failure]).or_default().push(sign));
    let mut blames: Vec<_> =
        groups.into_iter().filter_map(|(culprit, signs)| blame(culprit, &signs, cells, absent)).collect();
    blames.sort_by_key(|blame| Reverse((blame.verdict.state, blame.cells.len())));
    blames
}

fn is_fault(verdict: &Verdict) -> bool {
    matches!(verdict.state, State::Critical | State::Warning)
}

fn signs<'a>(cells: &'a [Cell], absent: &[Absent]) -> Vec<Sign<'a>> {
    let sign = |cell: usize, verdict: &'a Verdict, otherwise: Culprit| {
        let cause = verdict.cause.as_ref();
        let culprit = cause.and_then(|cause| cause.culprit.clone()).unwrap_or(otherwise);
        let failure = Failure { culprit, code: cause.map(|cause| cause.code), service: cells[cell].service_name() };
        Sign { cell, failure, verdict, is_deduced: false }
    };
    // For each port, a fault that takes its clients by whichever node they come in.
    let (mut signs, mut unexplained, mut behind) = (Vec::new(), Vec::new(), HashMap::<PortId, Failure>::new());
    for (index, cell) in cells.iter().enumerate() {
        let node = Culprit::node(&cell.node);
        let mut add = |sign: Sign<'a>, is_behind: bool| {
            if is_behind || matches!(sign.failure.culprit, Culprit::Service { .. }) {
                behind.entry(cell.port_id()).or_insert_with(|| sign.failure.clone());
            }
            signs.push(sign);
        };
        for it in cell.endpoints.iter().filter(|it| is_fault(&it.verdict)) {
            let sign = sign(index, &it.verdict, Culprit::Untraced(it.server()));
            let is_behind = sign.failure.culprit != node || it.server().node.as_ref() == Some(&cell.node);
            add(sign, is_behind);
        }
        let tries = cell.tries.iter().map(|it| &it.verdict);
        let (explained, others): (Vec<_>, Vec<_>) = tries.filter(|it| is_fault(it)).partition(|it| it.cause.is_some());
        for verdict in cell.own.iter().filter(|it| is_fault(it)).chain(explained) {
            add(sign(index, verdict, node.clone()), false);
        }
        unexplained.extend(others.into_iter().map(|verdict| sign(index, verdict, node.clone())));
    }
    let with_sound_endpoint = ports_with_sound_endpoint(cells);
    // A node that does not say what it did with a SYN may only have sent it to a bad pod.
    for mut sign in unexplained {
        let cell = &cells[sign.cell];
        let always_fails = cell.tries.iter().all(|it| it.verdict.state != State::Ok)
            && cell.tries.iter().filter(|it| is_fault(&it.verdict)).count() >= TOO_MANY_FOR_CHANCE;
        let is_the_nodes = always_fails && with_sound_endpoint.contains(&cell.port_id());
        if let Some(failure) = behind.get(&cell.port_id()).filter(|_| !is_the_nodes) {
            (sign.failure, sign.is_deduced) = (failure.clone(), true);
        } else if absent.iter().all(|it| it.node != cell.node) {
            // The node was traced and showed no fault, as when events were lost.
            sign.failure.culprit = Culprit::Untraced(Peer { node: Some(cell.node.clone()), ..Peer::default() });
        }
        signs.push(sign);
    }
    signs
}

/// Those with an endpoint that has answered every node that could tell.
fn ports_with_sound_endpoint(cells: &[Cell]) -> HashSet<PortId> {
    let mut is_sound = HashMap::new();
    for cell in cells {
        for it in cell.endpoints.iter().filter(|it| it.verdict.state != State::Unknown) {
            *is_sound.entry((cell.port_id(), it.destination)).or_insert(true) &= it.verdict.state == State::Ok;
        }
    }
    is_sound.into_iter().filter(|(_, is_sound)| *is_sound).map(|((port, _), _)| port).collect()
}

fn blame(culprit: &Culprit, signs: &[&Sign], cells: &[Cell], absent: &[Absent]) -> Option<Blame> {
    let is_own = |sign: &Sign| sign.failure.culprit == *culprit;
    // A node's own failures say more of it than those of the pods that cannot be reached on it.
    let has_own = matches!(culprit, Culprit::Node { .. }) && signs.iter().any(|sign| is_own(sign) && !sign.is_deduced);
    let mut by_code = BTreeMap::<Option<CauseCode>, Vec<&Sign>>::new();
    for sign in signs.iter().filter(|sign| !sign.is_deduced && (is_own(sign) || !has_own)) {
        by_code.entry(sign.failure.code).or_default().push(sign);
    }
    // A fault is plainer where it stops the SYN than where it stops the reply.
    let is_on_request = |sign: &Sign| sign.verdict.cause.as_ref().map(|it| it.direction == Direction::Request);
    let mut causes: Vec<_> = by_code.into_values().collect();
    causes.sort_by_key(|signs| {
        Reverse((signs.iter().map(|it| (it.verdict.state, is_on_request(it))).max(), signs.len()))
    });
    let clarity = |sign: &&&Sign| {
        let is_where_it_came_in = *culprit == Culprit::node(&cells[sign.cell].node);
        let told = sign.verdict.cause.as_ref().map(|it| (!it.evidence.is_empty(), it.certainty == Certainty::Observed));
        Reverse((sign.verdict.state, is_on_request(sign), told, is_where_it_came_in))
    };
    let mut examples = causes.iter().filter_map(|signs| signs.iter().min_by_key(clarity)).map(|it| it.verdict.clone());
    let mut verdict = examples.next()?;
    let fix = match (&verdict.cause, culprit) {
        (Some(cause), _) => culprit.fix(cause),
        (None, Culprit::Node { node }) if let Some(absent) = absent.iter().find(|it| it.node == *node) => {
            verdict.summary += &format!(" The node cannot say why. {}.", absent.reason.trim_end_matches('.'));
            let advice = log_in(node).summary;
            Fix::new(format!("{advice} If the machine is off or cut off, mend that first."))
        }
        (None, Culprit::Node { node } | Culprit::Untraced(Peer { node: Some(node), .. })) => log_in(node),
        (None, _) => Fix::new("`kptrace watch --all-nodes` shows what happens to a client's SYN."),
    };
    let (others, cells) =
        (examples.filter(|it| it.cause.is_some()).collect(), signs.iter().map(|it| it.cell).collect());
    Some(Blame { culprit: culprit.clone(), verdict, fix, others, cells })
}

fn log_in(node: &SmolStr) -> Fix {
    Fix::new(format!("Log in to {node} and run `kptrace check` there as root."))
}

impl Try {
    fn server(&self) -> Peer {
        Peer::new(self.pod.as_ref(), self.destination.ip)
    }
}
