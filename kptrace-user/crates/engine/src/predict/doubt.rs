//! Why the rules alone cannot say what would happen.

use std::fmt;

use model::{
    facts::{
        cluster::Role,
        other_proxy::OtherProxy,
        rules::{Action, Rule},
    },
    net::{Family, Hook, Mark},
    report::NoteCode,
};
use rules::{
    evaluate::{Branch, Effect, Obstacle, Outcome, Step},
    save::{Dump, Extent},
};

use super::{
    PredictedPath,
    answers::with_facts,
    assumptions::{Assumptions, translation},
};
use crate::diagnose::Decision;

/// What kube-proxy marks a packet with, unless its `masqueradeBit` is changed.
const MASQUERADE_MARK: Mark = Mark(0x4000);

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    /// A native nftables rule, named here, could stop or change the SYN.
    NativeRule(String),
    /// Matches that cannot be decided lead to different fates.
    Undecided,
    /// A rule, named here, leaves the SYN to a program, or has a target that is not understood.
    Target(String),
    /// This table is absent, is cut off, or only some of its lines are there.
    MissingRules(&'static str),
    /// This table holds native nftables rules, which iptables cannot print.
    Unprintable(String),
    /// Two sets of rules would translate it differently, and the kernel's order between them is not known.
    RivalTranslations,
    /// A routing rule, of this priority, selects by a mark that native nftables rules may set.
    RoutingRule(u32),
    Ipvs,
    OtherProxy(&'static OtherProxy),
    /// The Service's label names this proxy in place of kube-proxy.
    ProxyName(String),
    SyncPending,
    TooComplex,
    Unreadable(String),
    NoRules(Family),
    NoAddress(Family),
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NativeRule(rule) => {
                write!(f, "{rule} could stop or change the SYN, and native nftables rules are not evaluated")
            }
            Self::Undecided => f.write_str("the SYN's fate depends on matches that the rules alone do not decide"),
            Self::Target(rule) => write!(f, "{rule} has a target whose effect is not known from the rules"),
            Self::MissingRules(table) => write!(f, "the dump does not show the whole {table} table"),
            Self::Unprintable(table) => {
                write!(f, "the {table} table holds native nftables rules, which are not evaluated")
            }
            Self::RivalTranslations => {
                f.write_str("two backends have rules that translate the SYN, and either may be first")
            }
            Self::RoutingRule(priority) => write!(
                f,
                "routing rule {priority} selects by a mark that native nftables rules may set, and those are not evaluated"
            ),
            Self::Ipvs => f.write_str("in IPVS mode no rule says what becomes of the SYN"),
            Self::OtherProxy(proxy) => f.write_str(&proxy.blind_spot()),
            Self::ProxyName(name) => write!(f, "the Service's label service-proxy-name leaves it to {name}"),
            Self::SyncPending => {
                f.write_str("the Service has only just changed, and kube-proxy's next sync is not late yet")
            }
            Self::TooComplex => f.write_str("the rules branch or loop too often to be followed"),
            Self::Unreadable(error) => write!(f, "the rules cannot be read: {error}"),
            Self::NoRules(family) => write!(f, "the dump has no {family} rules"),
            Self::NoAddress(family) => write!(f, "this node has no {family} address"),
        }
    }
}

impl Assumptions<'_> {
    pub fn doubt(&self, branches: &[Branch], paths: &[PredictedPath]) -> Option<Doubt> {
        if let Some(name) = self.proxy_name() {
            return Some(Doubt::ProxyName(name));
        }
        let dumps = self.rules.dumps();
        if let Some(table) = dumps.iter().flat_map(|dump| &dump.tables).find(|it| it.extent == Extent::Unprintable) {
            return Some(Doubt::Unprintable(table.name.to_string()));
        }
        let of_branch = |it| self.obstacle(it).or_else(|| self.hazard(it)).or_else(|| self.routing_by_mark(it));
        if let Some(doubt) = branches.iter().find_map(of_branch) {
            return Some(doubt);
        }
        // `iptables -S` and `iptables-save -t` print one table, and the other may hold anything.
        let is_lacking =
            |table: &&str| self.node.is_none() && dumps.iter().all(|dump| dump.table(table, self.syn.family).is_none());
        if let Some(table) = ["nat", "filter"].into_iter().find(is_lacking) {
            return Some(Doubt::MissingRules(table));
        }
        let targets =
            |branches: &[Branch]| branches.iter().map(|it| it.packet.destination.address()).collect::<Vec<_>>();
        let does_order_matter = dumps.len() > 1 && {
            let (one, other) = (targets(branches), targets(&self.branches(&[dumps[1], dumps[0]])));
            one.iter().any(|target| !other.contains(target))
        };
        if does_order_matter || self.native_entry().is_some() && branches.iter().any(|it| translation(it).is_some()) {
            return Some(Doubt::RivalTranslations);
        }
        let mut notes = paths.iter().flat_map(|predicted| &predicted.report.notes);
        if notes.any(|note| note.code == NoteCode::SyncPending) {
            return Some(Doubt::SyncPending);
        }
        let fate = |it: &PredictedPath| (it.report.handled_by, it.report.cause.as_ref().map(|cause| cause.code));
        let Some(first) = paths.first() else { return Some(Doubt::TooComplex) };
        let is_open = paths.iter().any(|predicted| !predicted.assumptions.is_empty());
        (is_open && paths.iter().any(|predicted| fate(predicted) != fate(first))).then_some(Doubt::Undecided)
    }

    fn proxy_name(&self) -> Option<String> {
        let destination = self.address(self.packet.destination);
        with_facts(self.outside, |facts| {
            let port = facts.services(destination).known()?.matches.iter().find(|it| it.role != Role::Endpoint)?;
            port.proxy_name.as_ref().filter(|_| self.entry.is_none()).map(ToString::to_string)
        })
    }

    fn obstacle(&self, branch: &Branch) -> Option<Doubt> {
        Some(match branch.outcome {
            Outcome::Unknown(Obstacle::Target) => {
                Doubt::Target(branch.decider()?.rule.quote(self.syn.family).to_string())
            }
            Outcome::Unknown(Obstacle::MissingRules { table }) => Doubt::MissingRules(table),
            Outcome::Unknown(Obstacle::Limit) => Doubt::TooComplex,
            _ if self.is_left_to_ipvs(branch) => Doubt::Ipvs,
            _ => return None,
        })
    }

    /// The routing rule that would send it another way if native rules had marked it.
    fn routing_by_mark(&self, branch: &Branch) -> Option<Doubt> {
        let to = branch.packet.destination.ip.exact().filter(|_| branch.outcome == Outcome::Passed)?;
        let is_any_mark_set = self.rules.hazards.iter().any(|(_, hazard)| hazard.action == Action::SetMark);
        let is_masqueraded = self.native_entry().is_some() && branch.packet.mark.exact().is_none();
        let marks: Vec<(u32, Mark)> = with_facts(self.outside, |facts| {
            let rules = facts.routing(to).known().into_iter().flat_map(|routing| &routing.rules);
            rules.filter_map(|rule| Some((rule.priority, rule.mark?.0))).collect()
        });
        let possible = marks.into_iter().filter_map(|(priority, selected)| match (is_any_mark_set, is_masqueraded) {
            (true, _) => Some((priority, selected)),
            (false, true) => Some((priority, Mark(selected.0 & MASQUERADE_MARK.0))),
            (false, false) => None,
        });
        let expected = self.way(&branch.packet);
        let mut others = possible.filter(|(_, mark)| self.way_with_mark(&branch.packet, *mark) != expected);
        others.next().map(|(priority, _)| Doubt::RoutingRule(priority))
    }

    /// Whether a rule accepts it for its mark, in a FORWARD chain that would otherwise drop it.
    fn passes_by_its_mark(&self, branch: &Branch) -> bool {
        let drops = |dump: &&Dump| {
            dump.table("filter", self.syn.family)
                .and_then(|it| it.chain(Hook::Forward.name()))
                .is_some_and(|it| it.drops_by_policy)
        };
        let is_for_mark = |step: &Step| {
            step.hook == Hook::Forward
                && step.effect == Effect::Accept
                && step.rule.text.is_some_and(|it| it.contains(" --mark "))
        };
        branch.outcome == Outcome::Passed
            && branch.steps.iter().any(is_for_mark)
            && self.rules.dumps().iter().any(drops)
    }

    /// A SYN that iptables stops is lost whatever else could stop it, but not if that could send it elsewhere.
    fn hazard(&self, branch: &Branch) -> Option<Doubt> {
        let ports: Vec<u16> = branch.packet.destination.port.map_or(Vec::new(), |port| vec![self.syn.port, port]);
        let (_, hazard) = self.rules.hazards.iter().find(|(hook, hazard)| {
            let is_met = hook.is_none_or(|hook| {
                super::events::hooks(branch).contains(&hook)
                    || hook == Hook::Forward && super::ipvs::is_balanced(branch)
            });
            let matters = match hazard.action {
                Action::Drop | Action::Reject => branch.outcome == Outcome::Passed,
                Action::SetMark => {
                    self.passes_by_its_mark(branch) && matches!(hook, None | Some(Hook::Prerouting | Hook::Forward))
                }
                _ => true,
            };
            is_met && matters && hazard.may_apply(Rule::TCP, &ports)
        })?;
        Some(Doubt::NativeRule(Decision::inferred(&hazard.finding).name()))
    }
}
