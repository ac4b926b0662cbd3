//! `why SOURCE TARGET`.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail};
use futures::future::join_all;
use ipnet::IpNet;
use kubernetes::Catalog;
use model::{
    check::{Endpoint, State, Verdict},
    culprit::Culprit,
    facts::ObjectName,
    net::{Address, Protocol},
    report::{Cause, CauseCode, Certainty, Fix},
    text,
};
use remote::{Agents, Roster};
use smol_str::SmolStr;
use tokio::time::{Instant, sleep_until};
use wire::protocol::{Request, locate};

use super::{
    Answer, Options, Target,
    answer::{self, Blame},
    goal::{Aim, Goal},
    judge::Try,
    policies,
    round::{self, Plan},
    source::{self, Source},
};
use crate::{check::endpoints::CONTROLLER_LAG, names::Name};

/// kube-proxy is not late with a change before this.
const SYNC_LAG: Duration = Duration::from_millis(2500);
const MAX_STALE: usize = 16;
/// More sources than these would make the request long, so the nodes then look at every client.
const MAX_CLIENT_ADDRESSES: usize = 128;

/// One source's part.
struct Case {
    source: Arc<Source>,
    located: locate::Answer,
    goal: Goal,
}

/// `namespace` completes the names.
pub async fn between(
    agents: &mut Agents,
    from: &Name,
    to: &Target,
    namespace: &SmolStr,
    options: Options,
) -> Result<Answer> {
    let sources = source::find(agents, from, namespace).await?;
    for source in &sources.all {
        agents.work_here_if_at(&source.node, source.pod.as_ref().and_then(|pod| pod.node_address));
    }
    let aim = Aim::find(agents, to, namespace, &sources.all[0].node).await?;
    let mut selection = HashMap::new();
    sources.all.iter().for_each(|source| aim.goal.clone().unwrap_or_default().add_to(&mut selection, &source.node));
    let roster = roster_for(agents, &selection).await?;
    let (cases, unasked) = locate_all(agents, &roster, &sources.all, &aim).await?;

    let mut answer = try_all(agents, &cases, &aim, &options).await?;
    let home = sources.all[0].pod.as_ref().map_or(namespace, |pod| &pod.name.namespace);
    let unanswered: Vec<_> = cases.iter().filter(|it| it.located.is_unanswered).map(|it| it.source.clone()).collect();
    if !unanswered.is_empty() {
        add_dns_faults(&mut answer, agents, &roster, &unanswered, &options).await;
    }
    let has_dns_fault = answer.tries.iter().any(|it| it.plan.protocol != aim.protocol && it.is_fault());
    answer.blames.extend(without_connecting(agents, &cases, &aim, home).await.filter(|_| !has_dns_fault));
    let states = answer.tries.iter().map(|it| &it.verdict).chain(answer.blames.iter().map(|it| &it.verdict));
    let unasked_state = (!unasked.is_empty()).then_some(State::Unknown);
    let Some(state) = states.map(|verdict| verdict.state).chain(unasked_state).max() else {
        bail!("{} and {} have no IP family in common", sources.name, aim.name);
    };
    let limits: BTreeSet<_> = cases.iter().flat_map(|case| case.goal.limits.clone()).collect();
    answer.limits.extend(limits.into_iter().chain(sources.limit).chain(unasked));
    let summary = match aim.hosts.first().filter(|_| has_dns_fault) {
        Some(host) => {
            format!("{host} does not resolve, because {}", headline(state, &sources.name, &Aim::dns().name, &answer))
        }
        None => headline(state, &sources.name, &aim.name, &answer),
    };
    Ok(Answer { state, summary, ..answer })
}

/// Traces a query to the DNS servers of the sources whose own queries went unanswered.
async fn add_dns_faults(
    answer: &mut Answer,
    agents: &mut Agents,
    roster: &Roster,
    sources: &[Arc<Source>],
    options: &Options,
) {
    let aim = Aim::dns();
    let traced = match locate_all(agents, roster, sources, &aim).await {
        Ok((cases, _)) => try_all(agents, &cases, &aim, options).await,
        Err(error) => Err(error),
    };
    match traced {
        Ok(dns) if dns.tries.iter().any(Try::is_fault) => {
            answer.tries.extend(dns.tries);
            answer.blames.extend(dns.blames);
            answer.limits.extend(dns.limits);
            answer.nodes = Vec::from_iter(BTreeSet::from_iter(answer.nodes.drain(..).chain(dns.nodes)));
            answer.absent.extend(dns.absent);
        }
        Ok(_) => {}
        Err(error) => answer.limits.push(format!("the DNS queries could not be traced: {error:#}")),
    }
}

async fn roster_for(agents: &mut Agents, selection: &HashMap<SmolStr, BTreeSet<Address>>) -> Result<Roster> {
    selection.keys().for_each(|node| agents.expect(node));
    agents.roster(&Vec::from_iter(selection.keys().cloned())).await
}

/// With why the other sources could not be asked. Fails if none can.
async fn locate_all(
    agents: &Agents,
    roster: &Roster,
    sources: &[Arc<Source>],
    aim: &Aim,
) -> Result<(Vec<Case>, Vec<String>)> {
    let catalog = async {
        let home = sources[0].pod.as_ref().map(|pod| pod.name.namespace.as_str());
        match aim.goal {
            Some(_) => Catalog::default(),
            None => match agents.server.catalog(None).await {
                Ok(catalog) => catalog,
                Err(_) => agents.server.catalog(home).await.unwrap_or_default(),
            },
        }
    };
    let located = join_all(sources.iter().map(|source| source.locate(roster, aim)));
    let ((catalog, located), mut cases, mut unasked) = (tokio::join!(catalog, located), Vec::new(), Vec::new());
    for (source, located) in sources.iter().zip(located) {
        let Ok(located) = located.map_err(|error| unasked.push(format!("{error:#}"))) else { continue };
        let mut goal = match &aim.goal {
            Some(goal) => goal.clone(),
            None => Goal::at(agents, &catalog, &located.addresses, aim, &source.node).await,
        };
        let is_stale = |target: &Address| goal.service.is_some() && !goal.ready.contains(target);
        let stale = located.targets.iter().map(|it| Address::from(*it)).filter(is_stale).take(MAX_STALE);
        let stale: Vec<_> = stale.map(|address| Endpoint { address, pod: None, is_stale: true }).collect();
        goal.endpoints.extend(stale);
        cases.push(Case { source: source.clone(), located, goal });
    }
    match unasked.first() {
        Some(reason) if cases.is_empty() => bail!("{reason}"),
        _ => Ok((cases, unasked)),
    }
}

impl Case {
    fn plans(&self, protocol: Protocol) -> impl Iterator<Item = Plan> {
        let Self { source, goal, .. } = self;
        let is_used = |it: &&Endpoint| !goal.is_policy_local || it.is_stale || it.node() == Some(&source.node);
        // A name or a resolver may lead to just one of a Service's families.
        let is_in_reach = |it: &&Endpoint| {
            goal.addresses.is_empty() || goal.addresses.iter().any(|own| own.family() == it.address.family())
        };
        let endpoints =
            goal.endpoints.iter().filter(is_used).filter(is_in_reach).map(|it| (it.address, Some(it.clone())));
        let all = goal.addresses.iter().map(|address| (*address, None)).chain(endpoints);
        let plan = move |(destination, endpoint)| Plan {
            protocol,
            source: source.clone(),
            destination,
            service: goal.service.clone(),
            endpoint,
        };
        all.filter(|(address, _)| source.has_family(address.family())).map(plan)
    }
}

async fn try_all(agents: &mut Agents, cases: &[Case], aim: &Aim, options: &Options) -> Result<Answer> {
    let plans: Vec<_> = cases.iter().flat_map(|case| case.plans(aim.protocol)).collect();
    if plans.is_empty() {
        return Ok(Answer::new(State::Unknown, String::new()));
    }
    let mut selection = HashMap::new();
    cases.iter().for_each(|case| case.goal.add_to(&mut selection, &case.source.node));
    selection.retain(|_, addresses| !addresses.is_empty());
    let (roster, started) = (roster_for(agents, &selection).await?, Instant::now());
    let request = Request { from: clients(cases), ..options.request.clone() };
    let outcome = round::run(roster.clone(), request, selection, plans, options.timeout).await?;
    let (mut tries, mut limits): (Vec<_>, _) = (outcome.made.into_iter().map(Try::of).collect(), outcome.limits);
    if tries.iter().any(Try::is_fault) {
        limits.extend(excuse_changes(agents, &roster, cases, aim, &mut tries, started).await);
        limits.extend(policies::explain(&agents.server, &mut tries).await);
    }
    let (blames, nodes, absent) = (answer::blames(&tries), outcome.nodes, outcome.absent);
    Ok(Answer { tries, blames, nodes, absent, limits, ..Answer::new(State::Unknown, String::new()) })
}

/// Every source that a probe can have on its way, so that the nodes need not trace a busy Service's other clients.
fn clients(cases: &[Case]) -> Vec<IpNet> {
    // A `connect()` that finds no route has no source yet.
    let mut all = BTreeSet::<IpAddr>::from([Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]);
    all.extend(cases.iter().flat_map(|case| case.source.addresses.iter().chain(&case.located.node_addresses)));
    // Another node that translates a SYN gives it a source of its own.
    let is_whole = cases.iter().all(|case| case.goal.entry_nodes.is_empty()) && all.len() <= MAX_CLIENT_ADDRESSES;
    all.into_iter().filter(|_| is_whole).map(Into::into).collect()
}

/// A pod that ends meanwhile, as in a rollout, leaves nothing to mend. Nor do rules that kube-proxy then updates.
async fn excuse_changes(
    agents: &Agents,
    roster: &Roster,
    cases: &[Case],
    aim: &Aim,
    tries: &mut Vec<Try>,
    started: Instant,
) -> Option<String> {
    let service = cases.iter().find_map(|case| case.goal.service.as_ref())?;
    sleep_until(started + if tries.iter().any(Try::is_stale) { SYNC_LAG } else { CONTROLLER_LAG }).await;
    let catalog = agents.server.catalog(Some(&service.name.namespace)).await.ok()?;
    let port = catalog
        .services
        .get(&service.name)
        .and_then(|it| it.ports_of(aim.protocol).find(|port| port.name == service.port_name));
    let listed = port.map(|port| catalog.endpoints(&service.name, port)).unwrap_or_default();
    let ready: HashSet<_> = listed.iter().filter(|it| it.is_usable).map(|it| it.address).collect();
    let mut gone = BTreeSet::new();
    for case in cases {
        gone.extend(case.goal.ready.iter().filter(|it| !ready.contains(it)).map(|it| (&case.source.node, *it)));
        let mut stale = case.goal.endpoints.iter().filter(|it| it.is_stale).map(|it| it.address).peekable();
        if stale.peek().is_some()
            && let Ok(again) = case.source.locate(roster, aim).await
        {
            let is_over =
                |it: &Address| ready.contains(it) || again.targets.iter().all(|kept| Address::from(*kept) != *it);
            gone.extend(stale.filter(is_over).map(|it| (&case.source.node, it)));
        }
    }
    let is_excused = |it: &Try| it.is_fault() && gone.contains(&(&it.plan.source.node, it.server().0));
    let excused: BTreeSet<_> = tries.iter().filter(|it| is_excused(it)).map(|it| it.server().0).collect();
    tries.retain(|it| it.plan.endpoint.is_none() || !is_excused(it));
    for it in tries.iter_mut().filter(|it| is_excused(it)) {
        let summary =
            format!("The connection failed at {}, which was just leaving the Service. Try again.", it.server().0);
        it.verdict = Verdict::new(State::Unknown, summary);
    }
    (!excused.is_empty()).then(|| format!("passed over, since the Service has just lost them: {}", text::list(excused)))
}

/// A name that does not resolve, or a headless Service with no endpoint.
async fn without_connecting(agents: &Agents, cases: &[Case], aim: &Aim, home: &SmolStr) -> Option<Blame> {
    let unresolved: Vec<_> =
        cases.iter().filter_map(|case| Some((&case.source, case.located.failure.as_ref()?))).collect();
    if let (Some((_, failure)), Some(host)) = (unresolved.first(), aim.hosts.first()) {
        let mut labels = host.split('.').map(SmolStr::from);
        let meant = ObjectName { name: labels.next()?, namespace: labels.next().unwrap_or(home.clone()) };
        let near = agents.server.services_near(&meant).await;
        let advice = match near.contains(&format!(" {meant}?")) || near.contains(&format!(" {meant} ")) {
            true => {
                format!("Service {meant} exists, so look at the cluster's DNS, and at the dnsPolicy of the source.")
            }
            false => format!("Check the name{}", if near.is_empty() { "." } else { &near }),
        };
        let sources = text::list(unresolved.iter().map(|(source, _)| source));
        let verdict = Verdict::new(State::Critical, format!("{host} does not resolve for {sources}. {failure}"));
        return Some(Blame::untried(None, verdict, Fix::new(advice)));
    }
    let goal = aim.goal.as_ref().filter(|goal| goal.addresses.is_empty() && goal.endpoints.is_empty())?;
    let name = &goal.service.as_ref()?.name;
    let summary = format!("The headless Service {name} has no ready endpoint, so its name has no address.");
    let (namespace, own) = (text::word(&name.namespace), text::word(&name.name));
    let fix = Fix::new(format!("Check its selector and its pods: kubectl -n {namespace} describe service {own}"));
    let cause = Cause::new(CauseCode::NoEndpoints, Certainty::Inferred, summary).fix(fix.clone());
    Some(Blame::untried(Some(Culprit::Service { service: name.clone() }), Verdict::failure(cause), fix))
}

pub fn headline(state: State, source: &str, target: &str, answer: &Answer) -> String {
    let endpoints = |is_wanted: fn(&Try) -> bool| {
        let direct =
            answer.tries.iter().filter(|it| it.plan.endpoint.is_some() && it.plan.service.is_some() && !it.is_stale());
        direct.filter(|it| is_wanted(it)).map(Try::server_peer).collect::<HashSet<_>>().len()
    };
    let (all, failing) = (endpoints(|_| true), endpoints(Try::is_fault));
    let has_answer = answer.tries.iter().any(|it| it.verdict.state == State::Ok);
    let count = match (all, failing) {
        (2.., 1..) => format!(": {failing} of {all} endpoints {}", if failing == 1 { "fails" } else { "fail" }),
        (2.., 0) if state == State::Ok => format!(", and each of its {all} endpoints"),
        _ => String::new(),
    };
    match state {
        State::Ok => format!("{source} reaches {target}{count}"),
        State::Warning => format!("{source} reaches {target}, with a warning"),
        State::Unknown => format!("cannot tell whether {source} reaches {target}"),
        State::Critical if has_answer => format!("{source} does not always reach {target}{count}"),
        State::Critical => format!("{source} cannot reach {target}{count}"),
    }
}
