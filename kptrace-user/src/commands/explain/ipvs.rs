//! The part of a prediction that IPVS's table decides.

use engine::diagnose::forwarding_fix;
use model::{
    facts::{ipvs::VirtualService, node::Link},
    net::Hook,
    report::{Cause, CauseCode, Fix, Ipvs},
    text,
};
use rules::{
    evaluate::{Branch, Device, Outcome, Route, Truth, balance},
    save::Dump,
};

use super::{node::Way, outsider::Assumptions};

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
            Some(Way::Nowhere(_)) => Route::Nowhere,
            Some(Way::Out(Some(link))) => Route::Forward(Device::Named(link.name.clone())),
            Some(Way::Out(None)) | None => Route::Forward(Device::UNKNOWN),
        })
    }

    pub fn ipvs(&self, branch: &Branch) -> Option<Ipvs> {
        let (service, server) = (self.virtual_service(branch)?, branch.packet.destination.address());
        let server = server.filter(|_| is_balanced(branch));
        Some(Ipvs { virtual_service: service.address, scheduler: service.scheduler.clone(), server })
    }

    /// Whether one of kube-proxy's sets for policy Local keeps the SYN from SNAT, and it leaves for another node.
    fn is_sent_astray(&self, branch: &Branch) -> bool {
        let is_local_set = |word: &str| word.starts_with("KUBE-") && word.contains("-LOCAL");
        let texts = branch.steps.iter().filter(|step| step.rule.table == "nat").filter_map(|step| step.rule.text);
        let leaves_node = |link: &Link| link.is_tunnel() || self.packet.input == Device::Named(link.name.clone());
        is_balanced(branch)
            && branch.outcome == Outcome::Passed
            && branch.packet.source == self.packet.source
            && texts.flat_map(|text| text.split(' ')).any(is_local_set)
            && matches!(self.way(&branch.packet), Some(Way::Out(Some(link))) if leaves_node(link))
    }

    pub fn ipvs_cause(&self, branch: &Branch) -> Option<Cause> {
        let (port, target) = (self.syn.port, branch.packet.destination);
        if let Some(lack) = self.virtual_service(branch).and_then(VirtualService::lack) {
            let summary =
                format!("IPVS has no server for port {port} that takes new connections, so it rejects the SYN.");
            let advice = format!("Check the Service's endpoints and its traffic policy: kptrace ports {port}");
            return Some(Cause::new(CauseCode::NoEndpoints, summary).because(lack).fix(Fix::new(advice)));
        }
        if self.has_passed_input(branch)
            && self.has_listener(branch) == Some(false)
            && !self.balancing.elsewhere.is_empty()
        {
            let cause = Cause::new(CauseCode::AddressNotServed, format!("IPVS has no virtual service for {target}."));
            let evidence = format!("It serves port {port} only on {}.", text::list(&self.balancing.elsewhere));
            let advice = "Connect to an address that is served, or change kube-proxy's nodePortAddresses.";
            return Some(cause.because(evidence).fix(Fix::new(advice)));
        }
        if self.is_sent_astray(branch) {
            let summary =
                format!("Port {port} has traffic policy Local and no pod on this node, so no reply comes to the SYN.");
            let evidence = format!("IPVS sends it to {target} without SNAT, so the reply does not pass this node.");
            let cause = Cause::new(CauseCode::NoLocalEndpoints, summary).because(evidence);
            return Some(cause.fix(Fix::new("This is as designed. Connect to a node that has a pod.")));
        }
        let has_left =
            matches!((branch.hook, branch.outcome), (Hook::Postrouting, Outcome::Passed) | (Hook::Forward, _));
        let switch = self.forwarding_switch.as_ref().filter(|_| is_balanced(branch) && has_left)?;
        let summary = format!(
            "IPVS sends the SYN to {target}, but {} forwarding is off, so the kernel drops the reply.",
            self.syn.family
        );
        let cause = Cause::new(CauseCode::ForwardingDisabled, summary).on_reply();
        Some(cause.because(format!("{} is 0.", switch.replace('/', "."))).fix(forwarding_fix(switch)))
    }
}
