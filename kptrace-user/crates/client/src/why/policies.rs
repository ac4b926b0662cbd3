//! Sets the connections that a policy may have stopped beside the cluster's NetworkPolicies.

use std::collections::BTreeSet;

use kubernetes::{
    Server,
    api::describe,
    pods::{self, Pod},
    policy::{Connection, Party, Policies},
};
use model::{
    check::State,
    culprit::{Culprit, Peer},
    net::{Address, Family, Protocol},
    report::CauseCode::{self, *},
};

use super::{judge::Try, source::Source};

const MAX_EXPLAINED: usize = 32;
/// Not every agent that enforces a policy is known by its rules or programs.
const MAY_HIDE_A_POLICY: [CauseCode; 7] =
    [FirewallDrop, FirewallReject, KernelDrop, LostInTransit, NoReply, ProxyNotVisible, TcDrop];

pub fn connection<'a>(
    source: &'a Source,
    protocol: Protocol,
    server: Address,
    pod: Option<&'a Pod>,
) -> Option<Connection<'a>> {
    let ip = *source.addresses.iter().find(|ip| Family::of(**ip) == server.family())?;
    let client = Party { ip, pod: source.pod.as_ref() };
    Some(Connection { client, server: Party { ip: server.ip, pod }, protocol, port: server.port })
}

/// Returns what could not be read.
pub async fn explain(server: &Server, tries: &mut [Try]) -> Option<String> {
    let is_suspect = |it: &&mut Try| {
        it.verdict.state == State::Critical
            && it.code().is_none_or(|code| code == NetworkPolicy || MAY_HIDE_A_POLICY.contains(&code))
            // Policies apply after translation.
            && (it.plan.service.is_none() || it.plan.endpoint.is_some() || it.server().0 != it.plan.destination)
    };
    let suspects: Vec<_> = tries.iter_mut().filter(is_suspect).take(MAX_EXPLAINED).collect();
    let pods = suspects
        .iter()
        .flat_map(|it| [it.plan.source.pod.as_ref().map(|pod| &pod.name), it.server().1.map(|pod| &pod.name)]);
    let namespaces = Vec::from_iter(pods.flatten().map(|name| name.namespace.clone()).collect::<BTreeSet<_>>());
    let reading = async {
        let policies = Policies::read(&server.client, Some(&namespaces)).await?;
        for it in suspects {
            let pod = match it.server().1 {
                Some(pod) => pods::get(&server.client, &pod.name).await?,
                None => None,
            };
            add(it, &policies, pod.as_ref());
        }
        anyhow::Ok(())
    };
    reading.await.err().map(|error| format!("cannot read the NetworkPolicies: {}", describe(error.as_ref())))
}

fn add(it: &mut Try, policies: &Policies, server: Option<&Pod>) {
    let source = it.plan.source.clone();
    let Some(connection) = connection(&source, it.plan.protocol, it.server().0, server) else { return };
    let fix = policies.fix(&connection);
    let Some(cause) = it.verdict.cause.as_mut().filter(|cause| cause.code == NetworkPolicy) else {
        if let Some(fix) = fix {
            it.policies = policies.explain(&connection);
            it.policies.push(format!("So wherever they are enforced, the NetworkPolicies deny this connection. {fix}"));
        }
        return;
    };
    it.policies = policies.explain(&connection);
    match fix {
        Some(fix) => cause.fix.summary = fix,
        None if policies.allow(&connection) => it.policies.push(
            "So the NetworkPolicies allow it. Look at the CNI's own kinds of policy, and at whether its agent is up to date.".into(),
        ),
        None => {}
    }
    if let Some(pod) = source.pod.as_ref().filter(|_| policies.deny_egress(&connection)) {
        cause.culprit = Some(Culprit::Pod(Peer::new(Some(&pod.for_report()), connection.client.ip)));
    }
}
