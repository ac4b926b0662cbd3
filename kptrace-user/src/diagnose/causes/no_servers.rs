//! `no-endpoints` and `no-local-endpoints` in IPVS mode, where a virtual service refuses and no rule does.

use super::*;
use crate::facts::cluster::Role;

pub fn find(case: &Case) -> Option<Cause> {
    let fall = case.netfilter_fall()?;
    let service = case.refuser(fall)?;
    let is_alone = case.start.setup.rule_trace || case.suspects.findings.is_empty() && !case.suspects.is_blind;
    let cause = |code, summary| {
        let cause = Cause::new(code, summary).at(fall).observed_if(case.is_port_unreachable() && is_alone);
        cause.also(service.lack())
    };
    let Some(intent) = &case.intent else {
        let summary = format!("IPVS has no server for {}, so it rejects the SYN.", service.address);
        let advice = "Find the Service with this port, and check its endpoints and its traffic policy.";
        return Some(cause(CauseCode::NoEndpoints, summary).fix(Fix::new(advice)));
    };
    let is_local = intent.port.is_some_and(|port| {
        let has_policy =
            if port.role == Role::ClusterIp { port.is_internal_policy_local } else { port.is_external_policy_local };
        has_policy && port.usable_endpoints().next().is_some()
    });
    if is_local && service.servers.is_empty() {
        let (summary, places, fix) = no_local_endpoints::tell(case, intent, "IPVS rejects");
        return Some(cause(CauseCode::NoLocalEndpoints, summary).also(places).fix(fix));
    }
    let (why, advice) = no_endpoints::why(case, intent);
    let mut fix = Fix::new(advice);
    if let Some(ready) =
        service.servers.iter().find(|it| it.is_translated && intent.has_endpoint(it.address) == Some(true))
    {
        let weigh = |weight| format!("ipvsadm -e -t {} -r {} -m -w {weight}", service.address, ready.address);
        fix = fix.command(weigh(1), weigh(0)).lasting("Lasts until whatever set the weight to 0 does so again.");
    }
    let summary =
        format!("IPVS has no server for {} that takes new connections, so it rejects the SYN.", intent.service.name);
    Some(cause(CauseCode::NoEndpoints, summary).also(why).fix(fix))
}
