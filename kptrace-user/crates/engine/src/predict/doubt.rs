//! Why the rules alone cannot say what would happen.

use std::fmt;

use model::{
    facts::{cluster::Role, other_proxy::OtherProxy, rules::Backend},
    net::{Family, Mark},
    report::NoteCode,
};
use rules::{
    Extent, Misprint,
    evaluate::{Assumption, Branch, Obstacle, Outcome},
};
use smol_str::SmolStr;

use super::{PredictedPath, answers::with_facts, assumptions::Assumptions};

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    Misprint(Misprint),
    /// Matches that cannot be decided lead to different fates. It names the first rule with such a match.
    Undecided(Option<String>),
    /// A rule, named here, leaves the SYN to a program, or has a statement that is not understood.
    Target(String),
    /// This table is absent, is cut off, or only some of its lines are there.
    MissingRules(SmolStr),
    /// This table holds native nftables rules, which iptables cannot print.
    Unprintable(String),
    /// Two sets of rules would translate it differently, and the kernel's order between them is not known.
    RivalTranslations,
    /// A routing rule, of this priority, selects by a mark that is not known.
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
    FromNode,
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misprint(misprint) => misprint.fmt(f),
            Self::Undecided(rule) => {
                f.write_str("the packet's fate depends on matches that the rules alone do not decide")?;
                rule.iter().try_for_each(|rule| write!(f, ", as in {rule}"))
            }
            Self::Target(rule) => {
                write!(f, "{rule} has a target or a statement whose effect is not known from the rules")
            }
            Self::MissingRules(table) => write!(f, "the dump does not show the whole {table} table"),
            Self::Unprintable(table) => {
                write!(f, "the {table} table holds native nftables rules, which iptables cannot print")
            }
            Self::RivalTranslations => {
                f.write_str("two backends have rules that translate the packet, and either may be first")
            }
            Self::RoutingRule(priority) => {
                write!(f, "routing rule {priority} selects by a mark, and the rules do not settle the packet's")
            }
            Self::FromNode => {
                f.write_str("--from is an address of this node, and only a packet that arrives is predicted")
            }
            Self::Ipvs => f.write_str("in IPVS mode no rule says what becomes of the packet"),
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
        let (rules, family) = (&self.rules.all, self.syn.family);
        if let Some(table) = rules.tables_for(family).find(|it| it.extent == Extent::Unprintable) {
            return Some(Doubt::Unprintable(table.name.to_string()));
        }
        let has_unknown_endpoint = |it: &Branch| self.is_translated(it) && it.packet.destination.address().is_none();
        let misprint =
            rules.misprint.filter(|it| *it == Misprint::OmitsMarks || branches.iter().any(has_unknown_endpoint));
        let of_branch = |it| self.obstacle(it).or_else(|| self.routing_by_mark(it));
        if let Some(doubt) = misprint.map(Doubt::Misprint).or_else(|| branches.iter().find_map(of_branch)) {
            return Some(doubt);
        }
        // `iptables -S` and `iptables-save -t` print one table, and the other may hold anything.
        let is_whole =
            self.node.is_some() || rules.tables_for(family).any(|table| table.backend == Some(Backend::Nftables));
        if let Some(table) =
            ["nat", "filter"].into_iter().find(|table| !is_whole && rules.named(table, family).next().is_none())
        {
            return Some(Doubt::MissingRules(table.into()));
        }
        let mut assumptions = branches.iter().flat_map(|branch| &branch.assumptions);
        let has_rivals = branches.iter().any(|it| it.packet.destination != branches[0].packet.destination);
        if has_rivals && assumptions.any(|it| matches!(it, Assumption::RunsFirst { is_nat: true, .. })) {
            return Some(Doubt::RivalTranslations);
        }
        let mut notes = paths.iter().flat_map(|predicted| &predicted.report.notes);
        if notes.any(|note| note.code == NoteCode::SyncPending) {
            return Some(Doubt::SyncPending);
        }
        let fate = |it: &PredictedPath| {
            (it.report.handled_by, it.report.outcome, it.report.cause.as_ref().map(|cause| cause.code))
        };
        let Some(first) = paths.first() else { return Some(Doubt::TooComplex) };
        let is_open = paths.iter().any(|predicted| !predicted.assumptions.is_empty());
        let rule = branches.iter().flat_map(|branch| &branch.assumptions).find_map(|assumption| match assumption {
            Assumption::Rule { rule, .. } | Assumption::Element { rule, .. } => Some(rule.quote(family).to_string()),
            _ => None,
        });
        (is_open && paths.iter().any(|predicted| fate(predicted) != fate(first))).then_some(Doubt::Undecided(rule))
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
            Outcome::Unknown(Obstacle::MissingRules) => Doubt::MissingRules(branch.table.into()),
            Outcome::Unknown(Obstacle::Limit) => Doubt::TooComplex,
            _ if self.is_left_to_ipvs(branch) => Doubt::Ipvs,
            _ => return None,
        })
    }

    /// The routing rule that would send it another way, if its mark is not known.
    fn routing_by_mark(&self, branch: &Branch) -> Option<Doubt> {
        let is_open = branch.outcome == Outcome::Passed && branch.packet.mark.exact().is_none();
        let to = branch.packet.destination.ip.exact().filter(|_| is_open)?;
        let marks: Vec<(u32, Mark)> = with_facts(self.outside, |facts| {
            let rules = facts.routing(to).known().into_iter().flat_map(|routing| &routing.rules);
            rules.filter_map(|rule| Some((rule.priority, rule.mark?.0))).collect()
        });
        let expected = self.way(&branch.packet);
        let mut others = marks.into_iter().filter(|(_, mark)| self.way_with_mark(&branch.packet, *mark) != expected);
        others.next().map(|(priority, _)| Doubt::RoutingRule(priority))
    }
}
