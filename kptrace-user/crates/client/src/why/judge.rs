//! Decides what one connection shows. It is pure.

use std::sync::Arc;

use model::{
    check::{Probe, State, Verdict},
    culprit::{Culprit, Peer},
    net::Address,
    report::{Cause, CauseCode, Certainty, Fix, Pod, Report},
};

use super::round::{Made, Plan};
use crate::check::{
    endpoints,
    judge::{Trial, about},
    mtu,
};

pub struct Try {
    pub plan: Plan,
    pub probe: Option<Probe>,
    pub report: Option<Arc<Report>>,
    pub verdict: Verdict,
    /// What the NetworkPolicies say of it, in sentences.
    pub policies: Vec<String>,
}

impl Try {
    pub fn of(Made { plan, probe, report }: Made) -> Self {
        let verdict = match &probe {
            Some(probe) => verdict(&plan, probe, report.as_ref()),
            None => Verdict::new(State::Unknown, format!("{} did not say how the connection went.", plan.source.node)),
        };
        Self { plan, probe, report, verdict, policies: Vec::new() }
    }

    /// Where its SYN was last sent.
    pub fn server(&self) -> (Address, Option<&Pod>) {
        let report = self.report.as_deref();
        let address = report.map_or(self.plan.destination, |report| report.dnat.unwrap_or(report.destination));
        let planned = self.plan.endpoint.as_ref().and_then(|endpoint| endpoint.pod.as_ref());
        (address, report.and_then(|report| report.pod.as_ref()).or(planned))
    }

    pub fn server_peer(&self) -> Peer {
        let (address, pod) = self.server();
        Peer::new(pod, address.ip)
    }

    pub fn code(&self) -> Option<CauseCode> {
        self.verdict.cause.as_ref().map(|cause| cause.code)
    }

    pub fn is_fault(&self) -> bool {
        matches!(self.verdict.state, State::Critical | State::Warning)
    }

    pub fn is_stale(&self) -> bool {
        self.plan.endpoint.as_ref().is_some_and(|endpoint| endpoint.is_stale)
    }
}

fn verdict(plan: &Plan, probe: &Probe, report: Option<&Arc<Report>>) -> Verdict {
    let (source, destination, node) = (&plan.source, plan.destination, &plan.source.node);
    let cause = report.and_then(|report| report.cause.as_ref());
    let reached = report.map_or(destination, |report| report.dnat.unwrap_or(report.destination));
    if let Some(proxy) = probe.accepted_at.filter(|it| *it != reached && source.pod_address().is_some()) {
        let summary = format!(
            "A process inside {source} took the connection on {proxy}, as a mesh's sidecar does, so that tells nothing of \
             {destination}. `kptrace watch --from-pod` shows the sidecar's own connections."
        );
        return Verdict::new(State::Unknown, summary);
    }
    if let Some(endpoint) = plan.endpoint.as_ref().filter(|endpoint| endpoint.is_stale && !probe.is_undecided) {
        let (state, end) = match &probe.failure {
            Some(failure) => (State::Critical, format!("A connection to it {failure}.")),
            None => (State::Warning, "It still answers.".into()),
        };
        let summary = format!(
            "kube-proxy's rules on this node are out of date: they send clients to {endpoint}, which is no longer a ready endpoint. {end}"
        );
        return about(node, Culprit::node(node), Verdict { state, ..endpoints::stale(summary) });
    }
    let pod = report.and_then(|report| report.pod.as_ref()).or(plan.endpoint.as_ref().and_then(|it| it.pod.as_ref()));
    let peer = || pod.map_or(reached.ip.to_string(), |pod| format!("{} ({pod})", reached.ip));
    match (&probe.failure, cause) {
        (None, None)
            if let Some(verdict) =
                probe.mtu.and_then(|it| mtu::between(node, pod.and_then(|pod| pod.node.as_ref()), &peer(), it)) =>
        {
            verdict
        }
        (None, None)
            if let Some(verdict) = probe.dns_response.and_then(|code| endpoints::of_dns_response(reached, code)) =>
        {
            verdict
        }
        (Some(_), Some(cause)) if cause.code == CauseCode::NoSourcePort => Verdict::failure(cause.clone()),
        (None, Some(cause)) if cause.code == CauseCode::StaleRule => {
            Verdict { state: State::Warning, ..Verdict::failure(cause.clone()) }
        }
        (Some(_), None) if report.is_none() && probe.is_unrouted && !probe.is_undecided => unrouted(plan, probe),
        _ => Trial { client: &source.to_string().into(), probe, report }.plainly(),
    }
}

fn unrouted(Plan { source, destination, protocol, .. }: &Plan, probe: &Probe) -> Verdict {
    let failure = probe.failure.as_deref().unwrap_or_default();
    let summary = format!(
        "The connection from {source} to {destination} {failure}, and no {} was seen to leave.",
        protocol.request()
    );
    let fix =
        Fix::new(format!("In the network of {source}, see `ip route get {}`, and restore the route.", destination.ip));
    let culprit = match source.pod.as_ref().zip(source.pod_address()) {
        Some((pod, ip)) => Culprit::Pod(Peer::new(Some(&pod.for_report()), ip)),
        None => Culprit::node(&source.node),
    };
    about(
        &source.node,
        culprit,
        Verdict::failure(Cause::new(CauseCode::NoRoute, Certainty::Inferred, summary).fix(fix)),
    )
}
