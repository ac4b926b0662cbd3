//! The cause that a predicted branch would have. As in a trace, it is the first point where the path
//! leaves what the Service intends.

use engine::diagnose::{Decision, allow, forwarding_fix, restore_service_jump};
use model::{
    facts::rules::{Backend, ProxyEntry, ProxyRules, TableId, Treatment},
    net::Hook,
    report::{Cause, CauseCode, Fix},
    text,
};
use rules::evaluate::{Branch, Effect, Kind, Outcome};

use super::{ipvs::is_balanced, node::Way, outsider::Assumptions};

const RESTART: &str = "Restart kube-proxy on this node, and read its log if the rules stay as they are.";

impl Assumptions<'_> {
    pub fn cause(&self, branch: &Branch, verdict: Option<&Decision>, dnat: Option<&Decision>) -> Option<Cause> {
        let has_had_its_turn = branch.hook != Hook::Prerouting || branch.outcome == Outcome::Passed;
        let of_service = self.entry.filter(|_| has_had_its_turn).and_then(|(proxy, entry)| match dnat {
            Some(rule) if rule.owner() != Some("kube-proxy") => Some(self.foreign_dnat(branch, entry, rule)),
            _ if self.is_translated(branch) => None,
            _ => self.untranslated(branch, proxy, entry, verdict),
        });
        let cause = of_service
            .or_else(|| self.ipvs_cause(branch))
            .or_else(|| Some(self.stopped(branch, verdict?)))
            .or_else(|| self.undelivered(branch))?;
        Some(cause.inferred())
    }

    fn foreign_dnat(&self, branch: &Branch, entry: &ProxyEntry, rule: &Decision) -> Cause {
        let (service, target) = (&entry.service, branch.packet.destination);
        let summary = format!("The SYN is meant for {service}, but {} translates it first, to {target}.", rule.name());
        let advice =
            format!("Two things claim port {}: move one of them to another port, or remove that rule.", entry.port);
        Cause::new(CauseCode::ForeignDnat, summary).because(rule.trail_evidence("SYN")).fix(Fix::new(advice))
    }

    fn untranslated(
        &self,
        branch: &Branch,
        proxy: &ProxyRules,
        entry: &ProxyEntry,
        verdict: Option<&Decision>,
    ) -> Option<Cause> {
        let (service, port) = (&entry.service, entry.port);
        let kubectl =
            |verb| format!("kubectl -n {} {verb} {}", text::word(&service.namespace), text::word(&service.name));
        let notrack = branch.steps.iter().find(|step| step.effect == Effect::NoTrack);
        let (code, summary, evidence, fix) = match (entry.treatment, notrack) {
            (Treatment::NoEndpoints, _) => (
                CauseCode::NoEndpoints,
                format!("{service} has no ready endpoint, so nothing translates the SYN."),
                "kube-proxy's rules say that the Service has no endpoints.".into(),
                Fix::new(format!(
                    "Check the Service's selector and its pods' readiness: {}",
                    kubectl("describe service")
                )),
            ),
            (Treatment::NoLocalEndpoints, _) => (
                CauseCode::NoLocalEndpoints,
                format!(
                    "{service} has traffic policy Local and no ready pod on this node, so kube-proxy drops the SYN."
                ),
                "kube-proxy's rules say that the Service has no local endpoints.".into(),
                Fix::new(format!(
                    "This is as designed. Connect to a node that has a pod: {}",
                    kubectl("get endpoints")
                )),
            ),
            (_, Some(step)) => (
                CauseCode::Untracked,
                format!("A notrack rule exempts the SYN from conntrack, so the nat chains of {service} never run."),
                format!("It matches {}.", step.rule.quote(self.syn.family)),
                Fix::new("Keep this port out of the notrack rule: a Service needs conntrack."),
            ),
            _ if branch
                .steps
                .iter()
                .any(|step| step.rule.chain.starts_with("KUBE-FW-") || step.effect.jumps_to("KUBE-FW-")) =>
            {
                (
                    CauseCode::SourceRange,
                    format!(
                        "The client is outside the loadBalancerSourceRanges of {service}, so its SYN is not translated."
                    ),
                    "No rule of the Service's KUBE-FW- chain admits it.".into(),
                    Fix::new(format!(
                        "If it should be let in, add its network to that field: {}",
                        kubectl("edit service")
                    )),
                )
            }
            _ if !proxy.hooked.contains(&Hook::Prerouting) => (
                CauseCode::RulesMissing,
                format!("Port {port} belongs to {service}, but no rule on this node translates the SYN."),
                format!(
                    "The Service's rules exist, but nothing on the PREROUTING hook jumps to them ({}).",
                    proxy.backend
                ),
                match proxy.backend {
                    Backend::Nftables => Fix::new(RESTART),
                    backend => restore_service_jump(
                        "Restore the jump to kube-proxy's rules, or restart kube-proxy, and find what flushed the chain.",
                        self.rules.program(backend, self.syn.family),
                        &TableId::new(backend, self.syn.family, "nat").chain(Hook::Prerouting.name()),
                    ),
                },
            ),
            _ if proxy.node_port_addresses.as_ref().is_some_and(|served| !served.is_empty())
                && (!self.is_served() || self.packet.destination.ip.exact().is_none()) =>
            {
                (
                    CauseCode::AddressNotServed,
                    format!("The rules for {service} are in place, but NodePort {port} is not served on this address."),
                    format!("It is served only on {}.", text::list(proxy.node_port_addresses.iter().flatten())),
                    Fix::new("Connect to an address that is served, or change kube-proxy's nodePortAddresses."),
                )
            }
            _ => (
                CauseCode::RulesMissing,
                format!("Port {port} belongs to {service}, but no rule on this node translates the SYN."),
                match branch
                    .steps
                    .iter()
                    .rfind(|step| step.rule.table == "nat" && step.hook == Hook::Prerouting && step.rule.text.is_some())
                {
                    Some(step) => format!("The last nat rule that it matches is {}.", step.rule.quote(self.syn.family)),
                    None => "The Service has an entry in kube-proxy's rules, but the SYN does not reach it.".into(),
                },
                Fix::new(RESTART),
            ),
        };
        let code = if code == CauseCode::RulesMissing && self.has_listener(branch) == Some(true) {
            CauseCode::PortTaken
        } else {
            code
        };
        let cause = Cause { hook: verdict.map(|_| branch.hook), ..Cause::new(code, summary) };
        Some(cause.because(evidence).also(verdict.map(|rule| format!("It is stopped by {}.", rule.name()))).fix(fix))
    }

    fn stopped(&self, branch: &Branch, verdict: &Decision) -> Cause {
        let (code, verb) = match branch.outcome {
            Outcome::Rejected => (CauseCode::FirewallReject, "rejects"),
            _ => (CauseCode::FirewallDrop, "drops"),
        };
        let target = branch.packet.destination;
        let is_reply = branch.packet.kind == Kind::SynAck;
        let (object, packet) = if is_reply { ("the reply", "SYN-ACK") } else { ("it", "SYN") };
        let lead = match self.is_translated(branch) {
            true if is_balanced(branch) => format!("IPVS sends the SYN to {target}"),
            true => format!("This node translates the SYN to {target}"),
            false => "The SYN reaches this node".into(),
        };
        let cause = Cause::new(code, format!("{lead}, then {} {verb} {object}.", verdict.name()));
        let cause = if is_reply { cause.on_reply() } else { cause };
        let cause = Cause { hook: Some(branch.hook), ..cause }.because(verdict.trail_evidence(packet));
        let output = if let rules::evaluate::Device::Named(name) = &branch.packet.output { name } else { "" };
        if let Some(plugin) = verdict.policy_enforcer(output) {
            let advice = format!("Allow the client to reach {target} in the NetworkPolicy that selects the pod.");
            let cause = Cause { code: CauseCode::NetworkPolicy, ..cause };
            return cause.because(format!("That is how {plugin} enforces network policies.")).fix(Fix::new(advice));
        }
        let (port, is_forwarded) = (self.syn.port, branch.hook != Hook::Input && self.is_translated(branch));
        let (what, matching) = match is_forwarded {
            true => (
                format!("forwarded traffic to the pods (here {target})"),
                format!("-m conntrack --ctorigdstport {port}"),
            ),
            false => (
                format!("TCP port {}", target.port.unwrap_or(port)),
                format!("--dport {}", target.port.unwrap_or(port)),
            ),
        };
        let (chain, program) = (verdict.chain_to_mend(), self.rules.program(verdict.backend(), self.syn.family));
        let fix = Fix::new(allow::advice(&what, verdict.owner(), is_forwarded));
        let fix = allow::insert_iptables(fix, program, &chain, &format!("-p tcp {matching} -j ACCEPT"));
        let cause = cause.fix(fix.lasting(allow::UNTIL_RELOAD));
        match verdict.near_miss.filter(|_| self.entry.is_some() || is_balanced(branch)) {
            Some(miss) => engine::diagnose::near_miss::add(cause, miss, &chain, verdict.is_policy(), program),
            None => cause,
        }
    }

    /// The rules let it pass, and the rest of the node does not.
    fn undelivered(&self, branch: &Branch) -> Option<Cause> {
        let target = branch.packet.destination;
        if !self.is_translated(branch) && self.has_listener(branch) == Some(false) {
            let summary =
                format!("No rule translates port {} on this node, and no socket listens on {target}.", self.syn.port);
            let advice = "If a Service has this NodePort, kube-proxy has not written its rules: see whether it runs. \
                          Otherwise use the right port.";
            let cause = Cause::new(CauseCode::NoListener, summary);
            return Some(cause.because("The SYN reaches the node's TCP untranslated.").fix(Fix::new(advice)));
        }
        let way = self.way(&branch.packet).filter(|_| matches!(branch.hook, Hook::Prerouting | Hook::Output))?;
        match (way, &self.forwarding_switch) {
            (_, Some(switch)) if !is_balanced(branch) => {
                let summary = format!(
                    "The SYN is bound for {target}, but {} forwarding is off, so the kernel drops it.",
                    self.syn.family
                );
                let cause = Cause::new(CauseCode::ForwardingDisabled, summary);
                Some(cause.because(format!("{} is 0.", switch.replace('/', "."))).fix(forwarding_fix(switch)))
            }
            (Way::Nowhere(kind), _) => {
                let evidence =
                    kind.map_or("No route covers it.".into(), |kind| format!("Its route is of the type {kind}."));
                let cause = Cause::new(
                    CauseCode::NoRoute,
                    format!("The SYN is bound for {target}, to which this node has no route."),
                );
                Some(cause.because(evidence).fix(Fix::new("Restore the route, which the network plugin should keep.")))
            }
            _ => None,
        }
    }
}
