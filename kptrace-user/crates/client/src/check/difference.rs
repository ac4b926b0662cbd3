//! Sets a failing node beside one that works: where their paths part, and what differs there. It is pure.

use std::collections::HashSet;

use model::{
    check::{Aspect, Kind, Question, State},
    culprit::Culprit,
    net::Hook,
    report::{CauseCode, Hop, Report, Step, StepPlace, StepVerdict},
    text,
};
use output::story::path_lines;
use smol_str::SmolStr;

use super::{grid::Cell, plan::Node};

pub const MAX_DIFFERENCES: usize = 8;
const MAX_SUBJECTS: usize = 3;
const MAX_LINES: usize = 50;

pub struct Difference {
    pub port: u16,
    pub cause: CauseCode,
    /// How many steps the two paths share.
    pub shared_steps: usize,
    pub failing: Side,
    pub working: Side,
    /// `None` if the nodes could not be asked.
    pub differs: Option<Vec<Differs>>,
    /// What to ask both. `None` if they differ in their endpoints, which they have told already.
    pub question: Option<Question>,
    /// "filter/FORWARD", if a rule gave the verdict.
    chain: Option<String>,
}

/// A node's first step after the shared ones.
pub struct Side {
    pub node: SmolStr,
    /// `None` if its path ends there.
    pub place: Option<String>,
    pub what: String,
}

#[derive(Debug, PartialEq)]
pub struct Differs {
    pub subject: String,
    pub only_on_failing: Vec<String>,
    pub only_on_working: Vec<String>,
    /// Whether both have the same lines, and those above are the first that stand in another order.
    pub is_order: bool,
}

/// One node's steps of an attempt.
struct Stretch<'a> {
    report: &'a Report,
    hop: &'a Hop,
    /// With their places in the report's path.
    steps: Vec<(usize, &'a Step)>,
}

/// One for each node that is at fault, and each of its causes.
pub fn find(cells: &[Cell], nodes: &[Node]) -> Vec<Difference> {
    let mut differences = in_endpoints(cells, nodes);
    differences.extend(in_paths(cells));
    differences.truncate(MAX_DIFFERENCES);
    differences
}

/// Stale rules have the same shape as a twin's, and lead elsewhere.
fn in_endpoints(cells: &[Cell], nodes: &[Node]) -> Vec<Difference> {
    let targets = |cell: &Cell| {
        let offers = &nodes.iter().find(|node| node.name == cell.node)?.offers;
        let offer = offers.iter().find(|offer| (offer.port, &offer.service) == (cell.port, &cell.service))?;
        Some(offer.targets.as_ref()?.iter().map(ToString::to_string).collect::<Vec<_>>())
    };
    let is_stale = |cell: &Cell| {
        let verdicts = cell.own.iter().chain(cell.tries.iter().map(|it| &it.verdict));
        let mut causes = verdicts.flat_map(|verdict| &verdict.cause);
        causes.any(|it| it.code == CauseCode::StaleRule && it.culprit == Some(Culprit::node(&cell.node)))
    };
    let compare = |cell: &Cell| {
        let twin = cells.iter().find(|it| it.port_id() == cell.port_id() && it.verdict.state == State::Ok)?;
        let subject = format!("kube-proxy's endpoints for {}", cell.service.as_ref()?);
        let [failing, working] =
            [cell, twin].map(|it| [Aspect { kind: Kind::Chain, subject: subject.clone(), lines: targets(it) }]);
        let differs: Vec<_> = differing(&failing, &working).into_iter().map(|(_, differs)| differs).collect();
        let side = |cell: &Cell| {
            let what = format!("sends it to {}", text::list(targets(cell).unwrap_or_default()));
            Side { node: cell.node.clone(), place: None, what }
        };
        (!differs.is_empty()).then(|| Difference {
            port: cell.port,
            cause: CauseCode::StaleRule,
            shared_steps: 0,
            failing: side(cell),
            working: side(twin),
            differs: Some(differs),
            question: None,
            chain: None,
        })
    };
    let by_node = cells.chunk_by(|one, next| one.node == next.node);
    by_node
        .filter_map(|cells| cells.iter().filter(|cell| is_stale(cell)).find_map(compare))
        .take(MAX_DIFFERENCES)
        .collect()
}

fn in_paths(cells: &[Cell]) -> Vec<Difference> {
    let tries = |state| {
        let all = cells.iter().flat_map(|cell| &cell.tries);
        all.filter(move |it| it.verdict.state == state)
            .filter_map(|it| it.report.as_deref())
            .filter(|it| !it.path.is_empty())
    };
    let working: Vec<_> = tries(State::Ok).collect();
    let (mut told, mut differences) = (HashSet::new(), Vec::new());
    let mut failed: Vec<_> = tries(State::Critical).collect();
    // A node is best compared where the client comes in.
    failed.sort_by_key(|report| report.hops.get(1).is_none_or(|hop| hop.node != *report.blamed_node()));
    for report in failed {
        let Some((code, Some(Culprit::Node { node }))) = report.cause.as_ref().map(|it| (it.code, &it.culprit)) else {
            continue;
        };
        if code == CauseCode::StaleRule || differences.len() == MAX_DIFFERENCES || told.contains(&(code, node)) {
            continue;
        }
        let Some(failing) = stretches(report).find(|stretch| stretch.hop.node == *node) else { continue };
        let siblings = working
            .iter()
            .copied()
            .filter(|other| other.destination.port == report.destination.port)
            .flat_map(stretches);
        let twins =
            siblings.filter(|twin| twin.hop.node != *node && twin.hop.destination.port == failing.hop.destination.port);
        if let Some(twin) = twins.min_by_key(|twin| std::cmp::Reverse(failing.likeness(twin))) {
            told.insert((code, node));
            differences.extend(Difference::new(code, &failing, &twin));
        }
    }
    differences
}

/// Those of the nodes after the client, less any that the SYN went through twice.
fn stretches(report: &Report) -> impl Iterator<Item = Stretch<'_>> {
    let hops =
        report.hops.iter().skip(1).filter(|hop| report.hops.iter().filter(|it| it.node == hop.node).count() == 1);
    hops.map(move |hop| {
        let steps = report.path.iter().enumerate().filter(|(_, step)| step.node.as_ref() == Some(&hop.node));
        Stretch { report, hop, steps: steps.collect() }
    })
}

impl Stretch<'_> {
    fn shared_with(&self, other: &Self) -> usize {
        // What a step has in common with another node's, whatever their addresses and devices' names.
        let signature = |stretch: &Self, index: usize| {
            let (_, step) = stretch.steps.get(index)?;
            let is_as_it_came = [step.source, step.destination].contains(&stretch.hop.destination);
            Some((step.scope, step.place, step.packet, step.verdict, step.tunnel.is_some(), is_as_it_came))
        };
        (0..self.steps.len()).take_while(|index| signature(self, *index) == signature(other, *index)).count()
    }

    /// The best twin has the same way to go, and goes it alike for longest.
    fn likeness(&self, other: &Self) -> (bool, usize, bool, bool) {
        let shared = self.shared_with(other);
        let [own, others] = [self, other].map(|it| it.steps.get(shared).map(|(_, step)| &step.out_device));
        let has_pod = |it: &Self| it.report.pod.as_ref().is_some_and(|pod| pod.node.as_ref() == Some(&it.hop.node));
        (has_pod(self) == has_pod(other), shared, own == others, self.hop.dnat == other.hop.dnat)
    }

    fn side(&self, index: usize) -> Side {
        let node = self.hop.node.clone();
        let line =
            self.steps.get(index).and_then(|(at, step)| Some((path_lines(self.report).into_iter().nth(*at)?, step)));
        let Some((line, step)) = line else { return Side { node, place: None, what: "nothing more happened".into() } };
        let what = match (step.place, step.verdict) {
            (StepPlace::Hook(_), StepVerdict::Passed) if line.what.is_empty() => "passed unchanged".into(),
            (StepPlace::Hook(_), StepVerdict::Passed) => format!("{}: passed", line.what),
            _ => line.what,
        };
        Side { place: line.place.strip_prefix(&format!("{node} ")).map(String::from), node, what }
    }
}

impl Difference {
    fn new(cause: CauseCode, failing: &Stretch, working: &Stretch) -> Option<Self> {
        let shared_steps = failing.shared_with(working);
        let (_, step) = failing.steps.get(shared_steps).or(failing.steps.last())?;
        let hook_of = |step: &Step| if let StepPlace::Hook(hook) = step.place { Some(hook) } else { None };
        let dropped = failing.steps.iter().map(|(_, step)| *step).find(|step| step.verdict == StepVerdict::Dropped);
        // Without netfilter programs no step names a hook, and a translation is still PREROUTING's work.
        let untranslated = (failing.hop.dnat.is_none() && working.hop.dnat.is_some()).then_some(Hook::Prerouting);
        let rule = failing.report.rule.as_ref().filter(|rule| !rule.is_translation);
        let by_name = rule.and_then(|rule| Hook::ALL.into_iter().find(|hook| hook.name() == rule.chain));
        let outermost = dropped.unwrap_or(step).tunnel.map_or(step.destination, |tunnel| tunnel.destination);
        let question = Question {
            family: outermost.family(),
            hook: dropped.and_then(hook_of).or(by_name).or(hook_of(step)).or(untranslated),
            device: failing.steps[0].1.in_device.clone(),
            route_to: match cause {
                CauseCode::NoRoute | CauseCode::NeighbourUnreachable => Some(outermost.ip),
                CauseCode::ReversePathFilter | CauseCode::ReplyMisrouted => Some(failing.hop.client.ip),
                _ => None,
            },
        };
        Some(Self {
            port: failing.report.destination.port,
            cause,
            shared_steps,
            failing: failing.side(shared_steps),
            working: working.side(shared_steps),
            differs: None,
            question: Some(question),
            chain: rule.map(|rule| format!("{}/{}", rule.table, rule.chain)),
        })
    }

    pub fn compare(&mut self, failing: &[Aspect], working: &[Aspect]) {
        if failing.is_empty() || working.is_empty() {
            return;
        }
        let mut found = differing(failing, working);
        let is_chain = |kind: Kind| matches!(kind, Kind::BaseChain | Kind::Chain);
        let is_deciding =
            |it: &Differs| self.chain.as_ref().is_some_and(|chain| it.subject.ends_with(&format!(" {chain}")));
        // Nodes differ in many harmless ways, so what is nearest to the verdict stands alone.
        if found.iter().any(|(_, it)| is_deciding(it)) {
            found.retain(|(_, it)| is_deciding(it));
        } else if found.iter().any(|(kind, _)| is_chain(*kind)) {
            found.retain(|(kind, _)| is_chain(*kind));
        }
        self.differs = Some(found.into_iter().take(MAX_SUBJECTS).map(|(_, differs)| differs).collect());
    }
}

pub(super) fn differing(failing: &[Aspect], working: &[Aspect]) -> Vec<(Kind, Differs)> {
    fn lines<'a>(aspects: &'a [Aspect], of: &Aspect) -> Option<&'a [String]> {
        match aspects.iter().find(|it| it.subject == of.subject) {
            Some(aspect) => aspect.lines.as_deref(),
            None => (of.kind == Kind::BaseChain).then_some(&[]),
        }
    }
    let only = |these: &[String], those: &[String]| {
        let those: HashSet<_> = those.iter().collect();
        these.iter().filter(|line| !those.contains(line)).take(MAX_LINES).cloned().collect::<Vec<_>>()
    };
    let mut seen = HashSet::new();
    let compare = |aspect: &Aspect| {
        let (own, others) = (lines(failing, aspect)?, lines(working, aspect)?);
        let (mut only_on_failing, mut only_on_working) = (only(own, others), only(others, own));
        let is_order = only_on_failing.is_empty() && only_on_working.is_empty();
        if is_order {
            let (one, other) = own.iter().zip(others).find(|(one, other)| one != other)?;
            (only_on_failing, only_on_working) = (vec![one.clone()], vec![other.clone()]);
        }
        Some((aspect.kind, Differs { subject: aspect.subject.clone(), only_on_failing, only_on_working, is_order }))
    };
    failing.iter().chain(working).filter(|aspect| seen.insert(&aspect.subject)).filter_map(compare).collect()
}
