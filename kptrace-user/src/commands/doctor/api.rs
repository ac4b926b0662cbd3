//! What the API server lets these credentials read.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams},
};
use kubernetes::{
    Server, Sources,
    api::{self, Membership},
};
use model::{facts::node::Link, text};

use super::{Check, Finding};

const TIME_LIMIT: Duration = Duration::from_secs(4);
const USE_FILE: &str =
    "or save `kubectl get services,endpointslices,pods -A -o yaml` elsewhere and pass it as --services";

/// Only a bad file or kubeconfig that the user named is an error.
pub async fn examine(sources: &Sources, links: &[Link]) -> Result<Finding> {
    let (server, file) = sources.find().await?;
    let fallback = match file {
        Some(catalog) => format!("{} come from the file", text::count(catalog.services.len(), "Service")),
        None => "Services are known only from kube-proxy's rules".into(),
    };
    let server = match server {
        Some(Ok(server)) => server,
        Some(Err(error)) if sources.file.is_none() => {
            return Ok(
                Check::Api.limited(format!("{error:#}, so {fallback}"), format!("Pass --kubeconfig, {USE_FILE}"))
            );
        }
        _ => return Ok(Check::Api.ok(format!("not used; {fallback}"))),
    };
    let asked = tokio::time::timeout(TIME_LIMIT, ask(&server, links)).await;
    Ok(asked.unwrap_or_else(|_| Err(format!("it did not answer in {} s", TIME_LIMIT.as_secs()))).unwrap_or_else(
        |why| {
            let fix = format!("Check the kubeconfig and the way to that address, {USE_FILE}");
            Check::Api.limited(format!("cannot use {}: {why}. So {fallback}", server.url), fix)
        },
    ))
}

async fn ask(Server { client, url }: &Server, links: &[Link]) -> Result<Finding, String> {
    let may_list = async |resource: ApiResource| match Api::<DynamicObject>::all_with(client.clone(), &resource)
        .list(&ListParams::default().limit(1))
        .await
    {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.is_forbidden() || status.is_not_found() => Ok(false),
        Err(error) => Err(api::describe(&error)),
    };
    let has_endpoints = may_list(ApiResource::erase::<EndpointSlice>(&())).await?
        || may_list(ApiResource::erase::<core::Endpoints>(&())).await?;
    let resources = [
        ("services", "Service names", may_list(ApiResource::erase::<core::Service>(&())).await?),
        ("endpointslices", "endpoints", has_endpoints),
        ("pods", "the reason for having no endpoints", may_list(ApiResource::erase::<core::Pod>(&())).await?),
        ("nodes", "the check for another cluster", may_list(ApiResource::erase::<core::Node>(&())).await?),
    ];
    let addresses: Vec<_> = links.iter().flat_map(|link| &link.addresses).map(|address| address.addr()).collect();
    let refused = || resources.iter().filter(|(.., is_allowed)| !is_allowed);
    Ok(match api::membership(client, &host::name(), &addresses).await {
        Membership::Stranger => Check::Api.limited(
            format!("{url} has no Node with this machine's addresses, so its Services are not used"),
            "Choose this node's cluster with --kubeconfig or --context",
        ),
        _ if refused().next().is_some() => {
            let names = text::list(refused().map(|(name, ..)| name));
            Check::Api.limited(
                format!(
                    "{url} refuses to list {names}, which costs {}",
                    text::list(refused().map(|(_, cost, _)| cost))
                ),
                format!("Grant get, list and watch on {names} in all namespaces, {USE_FILE}"),
            )
        }
        Membership::Node(name) => {
            Check::Api.ok(format!("{url} lists all that is needed, and knows this node as {name}"))
        }
        Membership::Unknown => Check::Api.ok(format!("{url} lists all that is needed")),
    })
}
