//! The part of a prediction that IPVS's table decides.

use model::{
    facts::{ipvs::VirtualService, node::Link},
    net::Hook,
};
use rules::{
    Truth,
    evaluate::{Branch, Device, Outcome, Route, balance},
    owner::kube_proxy::{self, Proxy},
};

use super::{assumptions::Assumptions, node::Way};

pub fn is_balanced(branch: &Branch) -> bool {
    branch.packet.is_from_ipvs == Truth::Yes
}

impl<'a> Assumptions<'a> {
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
        self.has_passed_input(branch)
            && match self.node {
                Some(_) => self.virtual_service(branch).is_some_and(|service| service.lack().is_none()),
                None => {
                    self.entry.is_none() && Proxy::all(&self.rules.all, self.syn.family).any(Proxy::is_in_ipvs_mode)
                }
            }
    }

    pub fn through_ipvs(&self, branch: Branch<'a>) -> Vec<Branch<'a>> {
        let is_known =
            |service: &&VirtualService| service.lack().is_none() && service.servers.iter().all(|it| it.is_translated);
        let Some(service) = self.virtual_service(&branch).filter(is_known) else { return vec![branch] };
        balance(&self.rules.all, &branch, service, |branch| match self.way(&branch.packet) {
            Some(Way::Local) => Route::Local,
            Some(Way::Nowhere) => Route::Nowhere,
            Some(Way::Out(Some(link))) => {
                Route::Forward(Device::Named(link.name.clone()), link.is_kind("bridge").into())
            }
            Some(Way::Out(None)) | None => Route::Forward(Device::SOME, Truth::Undecided),
        })
    }

    /// Whether one of kube-proxy's sets for policy Local keeps the SYN from SNAT, and it leaves for another node.
    pub fn is_sent_astray(&self, branch: &Branch) -> bool {
        let leaves_node = |link: &Link| link.is_tunnel() || self.packet.input == Device::Named(link.name.clone());
        is_balanced(branch)
            && branch.outcome == Outcome::Passed
            && branch.packet.source == self.packet.source
            && branch.steps.iter().any(|step| kube_proxy::has_local_set(step.rule))
            && matches!(self.way(&branch.packet), Some(Way::Out(Some(link))) if leaves_node(link))
    }
}
