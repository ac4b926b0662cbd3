//! Why the rules alone cannot say what would happen.

use std::fmt;

use engine::diagnose::Decision;
use model::{
    facts::{
        ebpf_proxy::EbpfProxy,
        rules::{Action, Rule},
    },
    net::{Family, Hook},
};
use rules::{
    evaluate::{Branch, Obstacle, Outcome},
    save::Extent,
};

use super::{
    PredictedPath,
    outsider::{Assumptions, translation},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    /// A native nftables rule, named here, could stop or translate the SYN.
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
    Ipvs,
    EbpfProxy(EbpfProxy),
    TooComplex,
    Unreadable(String),
    NoRules(Family),
    NoAddress(Family),
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NativeRule(rule) => {
                write!(f, "{rule} could stop or translate the SYN, and native nftables rules are not evaluated")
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
            Self::Ipvs => f.write_str("in IPVS mode no rule says what becomes of the SYN"),
            Self::EbpfProxy(proxy) => f.write_str(&proxy.blind_spot()),
            Self::TooComplex => f.write_str("the rules branch or loop too often to be followed"),
            Self::Unreadable(error) => write!(f, "the rules cannot be read: {error}"),
            Self::NoRules(family) => write!(f, "the dump has no {family} rules"),
            Self::NoAddress(family) => write!(f, "this node has no {family} address"),
        }
    }
}

impl Assumptions<'_> {
    pub fn doubt(&self, branches: &[Branch], paths: &[PredictedPath]) -> Option<Doubt> {
        let dumps = self.rules.dumps();
        if let Some(table) = dumps.iter().flat_map(|dump| &dump.tables).find(|it| it.extent == Extent::Unprintable) {
            return Some(Doubt::Unprintable(table.name.to_string()));
        }
        if let Some(doubt) = branches.iter().find_map(|branch| self.obstacle(branch).or_else(|| self.hazard(branch))) {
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
        let fate = |it: &PredictedPath| (it.report.handled_by, it.report.cause.as_ref().map(|cause| cause.code));
        let Some(first) = paths.first() else { return Some(Doubt::TooComplex) };
        let is_open = paths.iter().any(|predicted| !predicted.assumptions.is_empty());
        (is_open && paths.iter().any(|predicted| fate(predicted) != fate(first))).then_some(Doubt::Undecided)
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

    /// A SYN that iptables stops is lost whatever else could stop it, but not if that could send it elsewhere.
    fn hazard(&self, branch: &Branch) -> Option<Doubt> {
        let ports: Vec<u16> = branch.packet.destination.port.map_or(Vec::new(), |port| vec![self.syn.port, port]);
        let (_, hazard) = self.rules.hazards.iter().find(|(hook, hazard)| {
            let is_met = hook.is_none_or(|hook| {
                super::predicted::hooks(branch).contains(&hook)
                    || hook == Hook::Forward && super::ipvs::is_balanced(branch)
            });
            let matters = branch.outcome == Outcome::Passed || !matches!(hazard.action, Action::Drop | Action::Reject);
            is_met && matters && hazard.may_apply(Rule::TCP, &ports)
        })?;
        Some(Doubt::NativeRule(Decision::inferred(&hazard.finding).name()))
    }
}
