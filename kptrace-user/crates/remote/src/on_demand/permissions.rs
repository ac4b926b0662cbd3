//! Asks RBAC beforehand, so that one message names all that is missing, and nothing is left half made.

use anyhow::{Result, ensure};
use futures::future::join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, Client, api::PostParams};

/// Each with its group and verbs. A WebSocket starts with a GET, and newer API servers ask for `create` as well.
const NEEDED: [(&str, &str, &[&str]); 3] = [
    ("pods", "", &["create", "list", "delete"]),
    ("pods/exec", "", &["get", "create"]),
    ("jobs", "batch", &["create", "patch", "delete"]),
];

pub async fn require(client: &Client, namespace: &str) -> Result<()> {
    let missing = join_all(NEEDED.map(async |(resource, group, verbs)| {
        let denied = join_all(verbs.iter().map(|verb| is_denied(client, namespace, group, resource, verb))).await;
        let verbs: Vec<_> =
            verbs.iter().zip(denied).filter(|(_, is_denied)| *is_denied).map(|(verb, _)| verb).collect();
        (!verbs.is_empty()).then(|| format!("{} {resource}", model::text::list(verbs)))
    }));
    let missing: Vec<_> = missing.await.into_iter().flatten().collect();
    ensure!(
        missing.is_empty(),
        "cannot start agents in the namespace {namespace}, because RBAC does not let this user {}. Have that granted, \
         or choose another namespace with --agent-namespace",
        missing.join(", nor ")
    );
    Ok(())
}

/// If the question fails, the request itself will tell.
async fn is_denied(client: &Client, namespace: &str, group: &str, path: &str, verb: &str) -> bool {
    let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
    let [namespace, group, resource, subresource, verb] =
        [namespace, group, resource, subresource, verb].map(|word| Some(word.to_owned()));
    let attributes = ResourceAttributes { namespace, group, resource, subresource, verb, ..Default::default() };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await;
    answer.is_ok_and(|review| review.status.is_some_and(|status| !status.allowed))
}
