//! The NodePorts: those that Services ask for, set against those that the rules have.

use std::collections::{BTreeMap, BTreeSet};

use kubernetes::{Catalog, Port, Service};
use linux::node::kube_proxy;
use model::{
    facts::kube_proxy::Distribution,
    facts::{ObjectName, cluster::Source, rules::ProxyEntry},
    net::{Address, Family, Hook},
    report, text,
};

use super::{Handling, Kind, Note, NoteCode, Protocol, Role, Serving, Survey, ipvs};

pub const SYNC_PENDING: &str = "The Service has only just changed, and kube-proxy's next sync is not late yet.";

/// The entries for one NodePort of one Service.
type Entries<'a> = Vec<(Family, &'a ProxyEntry)>;

pub fn find(survey: &Survey) -> Vec<Role> {
    let mut in_rules = BTreeMap::<(Protocol, u16, &ObjectName), Entries>::new();
    for proxy in survey.proxies() {
        for (protocol, entry) in proxy.entries.iter().filter(|(_, entry)| entry.ip.is_none()) {
            in_rules.entry((*protocol, entry.port, &entry.service)).or_default().push((proxy.family, entry));
        }
    }
    let mut roles = Vec::new();
    if let Some(catalog) = &survey.cluster.catalog {
        for (name, service) in &catalog.services {
            for port in &service.ports {
                let Some((number, protocol)) = port.node_port.zip(port.protocol.parse().ok()) else { continue };
                let entries = in_rules.remove(&(protocol, number, name)).unwrap_or_default();
                let role = Role::new(protocol, number, Kind::NodePort);
                roles.push(intended(
                    survey,
                    describe_port(role, survey, catalog, name, service, port),
                    service,
                    &entries,
                ));
            }
        }
    }
    roles.extend(in_rules.into_iter().map(|((protocol, number, _), entries)| {
        only_in_rules(survey, Role::new(protocol, number, Kind::NodePort), &entries)
    }));
    let unnamed = ipvs::unnamed(survey, &roles);
    roles.extend(unnamed.into_iter().map(|role| only_in_rules(survey, role, &Vec::new())));
    roles
}

/// Fills in what the catalog says of a Service's port.
pub fn describe_port(
    role: Role,
    survey: &Survey,
    catalog: &Catalog,
    name: &ObjectName,
    service: &Service,
    port: &Port,
) -> Role {
    let endpoints = catalog.endpoints(name, port);
    let ready = || endpoints.iter().filter(|endpoint| endpoint.is_usable);
    let addresses: BTreeSet<_> = ready().map(|endpoint| endpoint.address).collect();
    Role {
        service: Some(report::Service {
            name: name.clone(),
            port_name: port.name.clone(),
            source: survey.cluster.source(),
        }),
        service_port: Some(port.port),
        target_port: port.target_port.or(common_port(&addresses)),
        node_port: port.node_port,
        endpoints: catalog.endpoints.is_some().then(|| addresses.into_iter().collect()),
        endpoint_nodes: catalog
            .endpoints
            .as_ref()
            .and_then(|_| ready().map(|endpoint| endpoint.node.clone()).collect()),
        is_policy_local: Some(service.is_external_policy_local),
        ..role
    }
}

fn common_port(addresses: &BTreeSet<Address>) -> Option<u16> {
    Some(addresses.first()?.port).filter(|port| addresses.iter().all(|address| address.port == *port))
}

fn intended(survey: &Survey, mut role: Role, service: &Service, entries: &Entries) -> Role {
    // A hand-written file may have no ClusterIP, which is what tells the families.
    let wants = |family| service.families.contains(&family) || service.families.is_empty() && family == Family::Ipv4;
    role.serving = serving(survey, &role, entries, wants);
    role.proxy_name = service.proxy_name.clone().filter(|_| role.serving.iter().all(|it| !it.handling.is_by_rule()));
    if role.proxy_name.is_some() {
        role.serving.iter_mut().for_each(|serving| (serving.handling, serving.lack) = (Handling::Unknown, None));
    }
    let (name, port) = (role.service_name(), role.port);
    let has_process = survey.owners.values().any(|owner| owner.process == kube_proxy::NAME);
    let restart = restart_unless_late(survey);
    let doubt = match survey.cluster.is_live {
        true if !has_process && survey.distribution.is_none() && !survey.has_kube_proxys_rules() => {
            "If this cluster uses kube-proxy, find why it does not run on this node. If it has another proxy, ask that one."
        }
        true => &restart,
        false => "Or the --services file is out of date.",
    };
    let lacks: Vec<_> = role.serving.iter().filter_map(|serving| serving.lack.as_deref()).collect();
    if !lacks.is_empty() {
        let summary = format!("{name} has NodePort {port}, but {}. {doubt}", lacks.join(", and "));
        role.notes.push(Note::new(NoteCode::RulesMissing, summary));
    }
    // A file may be old, or hold only some namespaces, so it cannot fault a rule.
    if let Some(ready) = role.endpoints.as_ref().filter(|_| survey.cluster.is_live) {
        let stale: Vec<_> =
            targets(survey, &role, entries).into_iter().filter(|target| ready.binary_search(target).is_err()).collect();
        let refuses_ready = |serving: &Serving| {
            serving.handling == Handling::NoEndpoints && ready.iter().any(|ready| ready.family() == serving.family)
        };
        let what = match stale.is_empty() {
            false => Some(format!(
                "send port {port} to {}, which {name} does not have among its ready endpoints",
                text::list(stale)
            )),
            true => role
                .serving
                .iter()
                .any(refuses_ready)
                .then(|| format!("reject port {port}, although {name} has ready endpoints")),
        };
        role.notes
            .extend(what.map(|what| Note::new(NoteCode::StaleRule, format!("{} {what}. {doubt}", means(entries)))));
    }
    // A sync of one Service does not bring back rules that were flushed.
    let has_rules =
        survey.virtual_services.is_some() || survey.proxies().any(|it| it.rules.hooked.contains(&Hook::Prerouting));
    if has_rules && role.service.as_ref().is_some_and(|service| survey.is_sync_pending(&service.name)) {
        role.is_sync_pending = !std::mem::take(&mut role.notes).is_empty();
    }
    tell(survey, role)
}

fn restart_unless_late(survey: &Survey) -> String {
    format!("{} and read its log, unless that changed a moment ago.", Distribution::restart(survey.distribution))
}

fn only_in_rules(survey: &Survey, mut role: Role, entries: &Entries) -> Role {
    let targets = targets(survey, &role, entries);
    role.service = entries.first().map(|(_, entry)| report::Service {
        name: entry.service.clone(),
        port_name: entry.port_name.clone(),
        source: Source::Rules,
    });
    let has_family = |family| entries.iter().any(|(own, _)| *own == family) || ipvs::has_family(survey, &role, family);
    role.serving = serving(survey, &role, entries, has_family);
    role.node_port = Some(role.port);
    role.target_port = common_port(&targets);
    role.endpoints = Some(targets.into_iter().collect());
    let (name, port) = (role.service_name(), role.port);
    if survey.cluster.is_live {
        let summary = format!(
            "{} have NodePort {port} for {name}, but the cluster no longer does. {}",
            means(entries),
            restart_unless_late(survey)
        );
        role.notes.push(Note::new(NoteCode::StaleRule, summary));
    } else if let Some(lack) = role.serving.iter().find_map(|serving| serving.lack.as_ref()) {
        let summary =
            format!("{name} has NodePort {port}, but {lack}. {}.", Distribution::restart(survey.distribution));
        role.notes.push(Note::new(NoteCode::RulesMissing, summary));
    }
    tell(survey, role)
}

/// A family in which the node has no address is served nowhere, and that is no fault.
fn serving(survey: &Survey, role: &Role, entries: &Entries, wants: impl Fn(Family) -> bool) -> Vec<Serving> {
    let families =
        Family::BOTH.into_iter().filter(|family| wants(*family) && survey.addresses_in(*family).next().is_some());
    let of = |family| entries.iter().filter(|(own, _)| *own == family).map(|(_, entry)| *entry).collect::<Vec<_>>();
    let judge = |family| match survey.virtual_services {
        Some(_) if entries.is_empty() => ipvs::serving(survey, role, family),
        _ => Serving::judge(survey, family, &of(family)),
    };
    families.map(judge).collect()
}

fn targets(survey: &Survey, role: &Role, entries: &Entries) -> BTreeSet<Address> {
    if entries.is_empty() {
        return ipvs::targets(survey, role);
    }
    let of = |(family, entry): &(Family, &ProxyEntry)| {
        let proxy = survey.proxies().find(|proxy| proxy.family == *family)?;
        proxy.targets.get(&(entry.service.clone(), entry.port_name.clone()))
    };
    entries.iter().filter_map(of).flatten().copied().collect()
}

/// Whatever serves a NodePort for which the rules have no entry is IPVS.
fn means(entries: &Entries) -> &'static str {
    if entries.is_empty() { "IPVS's virtual services" } else { "kube-proxy's rules" }
}

/// Puts a NodePort into words.
fn tell(survey: &Survey, mut role: Role) -> Role {
    let served = || role.serving.iter().filter(|serving| serving.handling != Handling::RulesMissing);
    let (families, addresses): (Vec<_>, Vec<_>) = (
        served().map(|serving| serving.family).collect(),
        served().flat_map(|serving| serving.addresses.clone()).collect(),
    );
    let is_everywhere =
        families.iter().map(|family| survey.addresses_in(*family).count()).sum::<usize>() == addresses.len();
    let place = if is_everywhere { format!("every {} address", text::list(&families)) } else { text::list(&addresses) };
    let ports = match (role.service_port, role.target_port) {
        (Some(port), Some(target)) => format!(" (port {port} → targetPort {target})"),
        (Some(port), None) => format!(" (port {port})"),
        (None, Some(target)) => format!(" (targetPort {target})"),
        (None, None) => String::new(),
    };
    let in_family = |family| role.endpoints.iter().flatten().filter(|endpoint| endpoint.family() == family).count();
    // A dual-stack pod is an endpoint in each family.
    let count = Family::BOTH.map(in_family).into_iter().max().filter(|_| role.endpoints.is_some());
    let ready = count.map_or("endpoints".into(), |count| text::count(count, "ready endpoint"));
    let (fate, why) = match served().map(|serving| serving.handling).next() {
        Some(handling) if served().all(|serving| serving.is_by_ipvs) => ipvs::words(survey, &role, handling, &ready, &place),
        Some(Handling::Translated) => (
            format!("{ready}, on {place}"),
            format!(
                "On {place} of this node, kube-proxy's rules rewrite its destination (DNAT) to {}. That comes before any socket is looked up, so it needs none.",
                role.endpoints.as_ref().filter(|ready| !ready.is_empty()).map_or("an endpoint".into(), text::list)
            ),
        ),
        Some(Handling::NoEndpoints) => ("rejected: no endpoints".into(), "kube-proxy's rules have no endpoint for it, and reject it.".into()),
        Some(Handling::NoLocalEndpoints) => (
            "dropped: policy Local, and no endpoint here".into(),
            "Its externalTrafficPolicy is Local and kube-proxy finds no endpoint on this node, so its rules drop what comes from outside.".into(),
        ),
        Some(_) if let Some(proxy) = &role.proxy_name => (
            format!("{ready}; left to {proxy}"),
            format!("Its label service.kubernetes.io/service-proxy-name leaves it to {proxy}, so kube-proxy writes no rules for it."),
        ),
        Some(_) => match survey.other_proxy.as_ref().filter(|_| survey.rules.is_some()) {
            Some(proxy) => (format!("{ready}; left to {proxy}"), format!("No rule has it, but this node runs {proxy}, whose tables kptrace does not read.")),
            None => (format!("{ready}; rules not read"), "The rules could not be read, so whether this node serves it is unconfirmed. A NodePort needs no socket.".into()),
        },
        None if role.serving.is_empty() => ("not served: no address of its family".into(), "This node has no address of the Service's IP family.".into()),
        None => ("not served: rules missing".into(), "No rule translates what comes from outside.".into()),
    };
    let (fate, why) = match role.is_sync_pending {
        true => ("kube-proxy's next sync is pending".into(), format!("{why} {SYNC_PENDING}")),
        false => (fate, why),
    };
    let name = role.service_name();
    let is_confirmed = served().all(|serving| serving.handling.is_by_rule());
    let listener =
        survey.listeners_on(role.protocol, role.port).find_map(|listener| survey.owners.get(&listener.socket));
    role.brief = format!("{name}{ports}, {fate}");
    role.summary =
        format!("The NodePort of {}{name}{ports}. {why}", if role.service.is_some() { "Service " } else { "" });
    role.listener = listener.cloned();
    role.families = families;
    role.addresses = if is_confirmed { addresses } else { Vec::new() };
    role
}
