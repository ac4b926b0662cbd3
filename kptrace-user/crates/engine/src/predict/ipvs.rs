//! The part of a prediction that IPVS's table decides.

use model::{
    facts::{ipvs::VirtualService, node::Link},
    net::Hook,
};
use rules::{
    evaluate::{Branch, Device, Outcome, Route, Truth, balance},
    save::Dump,
};

use super::{assumptions::Assumptions, node::Way};

pub fn is_balanced(branch: &Branch) -> bool {
    branch.packet.is_from_ipvs == Truth::Yes
}

impl Assumptions<'_> {
    /// The virtual service that the SYN comes to on this branch.
    pub fn virtual_service(&self, branch: &Branch) -> Option<&VirtualService> {
        self.balancing.service.as_ref().filter(|_| is_balanced(branch) || self.has_passed_input(branch))
    }

    fn has_passed_input(&self, branch: &Branch) -> bool {
        (branch.outcome, branch.hook) == (Outcome::Passed, Hook::Input) && !self.is_translated(branch)
    }

    /// Whether the SYN may come to IPVS, and what IPVS would do is not known: a dump lacks its table,
    /// and a server that is not reached by NAT answers the client itself.
    pub fn is_left_to_ipvs(&self, branch: &Branch) -> bool {
        let has_ipvs_rules =
            |dump: &&Dump| dump.table("nat", self.syn.family).is_some_and(|nat| nat.chain("KUBE-NODE-PORT").is_some());
        self.has_passed_input(branch)
            && match self.node {
                Some(_) => self.virtual_service(branch).is_some_and(|service| service.lack().is_none()),
                None => self.entry.is_none() && self.rules.dumps().iter().any(has_ipvs_rules),
            }
    }

    pub fn through_ipvs<'d>(&self, dumps: &[&'d Dump], branch: Branch<'d>) -> Vec<Branch<'d>> {
        let is_known =
            |service: &&VirtualService| service.lack().is_none() && service.servers.iter().all(|it| it.is_translated);
        let Some(service) = self.virtual_service(&branch).filter(is_known) else { return vec![branch] };
        balance(dumps, &branch, service, |branch| match self.way(&branch.packet) {
            Some(Way::Local) => Route::Local,
            Some(Way::Nowhere) => Route::Nowhere,
            Some(Way::Out(Some(link))) => Route::Forward(Device::Named(link.name.clone())),
            Some(Way::Out(None)) | None => Route::Forward(Device::UNKNOWN),
        })
    }

    /// Whether one of kube-proxy's sets for policy Local keeps the SYN from SNAT, and it leaves for another node.
    pub fn is_sent_astray(&self, branch: &Branch) -> bool {
        let is_local_set = |word: &str| word.starts_with("KUBE-") && word.contains("-LOCAL");
        let texts = branch.steps.iter().filter(|step| step.rule.table == "nat").filter_map(|step| step.rule.text);
        let leaves_node = |link: &Link| link.is_tunnel() || self.packet.input == Device::Named(link.name.clone());
        is_balanced(branch)
            && branch.outcome == Outcome::Passed
            && branch.packet.source == self.packet.source
            && texts.flat_map(|text| text.split(' ')).any(is_local_set)
            && matches!(self.way(&branch.packet), Some(Way::Out(Some(link))) if leaves_node(link))
    }
}
