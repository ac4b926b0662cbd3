//! Lets an agent ask the API server through its client. A pod reaches the server by a ClusterIP, which is
//! the first thing that a node with broken rules loses.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::{Client, client::Body};
use tokio::{sync::OnceCell, time::timeout};

use crate::{Server, api::describe};

/// How long the server may take over its version at the start, and to begin any answer after that.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(3);
const REFUSAL: &str = r#"{"kind":"Status","status":"Failure","code":403,"reason":"Forbidden","message":"kptrace's client does not pass that on"}"#;

/// What the API server says to a GET. An error is in words.
pub struct Answer {
    pub status: u16,
    pub body: BoxStream<'static, Result<Vec<u8>, String>>,
}

/// Carries a path to the client.
pub type Carrier = Box<dyn Fn(String) -> BoxFuture<'static, Result<Answer, String>> + Send + Sync>;

/// A process has one client, as it has one stdin.
static CARRIER: OnceLock<Carrier> = OnceLock::new();
static FIRST_TRY: OnceCell<()> = OnceCell::const_new();
static IS_ONLY_WAY: AtomicBool = AtomicBool::new(false);
static IS_CUT_OFF: AtomicBool = AtomicBool::new(false);

/// From now on, a server that this process cannot reach is asked through `carrier`.
pub fn install(carrier: Carrier, is_only_way: bool) {
    CARRIER.get_or_init(|| carrier);
    IS_ONLY_WAY.store(is_only_way, Relaxed);
}

/// The server, for an agent that has no credentials of its own.
pub(crate) fn instead() -> Option<Server> {
    let carrier = CARRIER.get().filter(|_| IS_ONLY_WAY.load(Relaxed))?;
    Some(Server { client: client(carrier), url: "(through the client)".into() })
}

pub(crate) async fn with_fallback(server: Server) -> Server {
    let Some(carrier) = CARRIER.get() else { return server };
    let Server { client: direct, url } = server;
    FIRST_TRY.get_or_init(async || _ = ask_directly(&direct, &url, "/version", FIRST_PATIENCE).await).await;
    let words = if IS_CUT_OFF.load(Relaxed) { format!("{url} (through the client)") } else { url.clone() };
    let ask = move |path: String| {
        let (direct, url) = (direct.clone(), url.clone());
        async move { ask(carrier, &direct, &url, &path).await }.boxed()
    };
    Server { client: client(ask), url: words }
}

fn client(ask: impl Fn(String) -> BoxFuture<'static, Result<Answer, String>> + Send + 'static) -> Client {
    let service = tower::service_fn(move |request: Request<Body>| {
        let asking = ask(request.uri().to_string());
        async move {
            let Answer { status, body } = asking.await?;
            let body = StreamBody::new(body.map_ok(|bytes| Frame::data(Bytes::from(bytes))));
            Response::builder().status(status).body(body).map_err(|error| error.to_string())
        }
    });
    Client::new(service, "default")
}

async fn ask(carrier: &Carrier, direct: &Client, url: &str, path: &str) -> Result<Answer, String> {
    if !IS_CUT_OFF.load(Relaxed)
        && let Some(answer) = ask_directly(direct, url, path, PATIENCE).await
    {
        return Ok(answer);
    }
    let relayed = carrier(path.into()).await?;
    if relayed.status != StatusCode::FORBIDDEN {
        return Ok(relayed);
    }
    // The client may have fewer rights than the agent, whose own way may only have been slow.
    get(direct, path).await.or(Ok(relayed))
}

async fn ask_directly(direct: &Client, url: &str, path: &str, limit: Duration) -> Option<Answer> {
    let answer = timeout(limit, get(direct, path)).await;
    let answer = answer.unwrap_or_else(|_| Err(format!("no answer in {} s", limit.as_secs())));
    if let Err(reason) = &answer
        && !IS_CUT_OFF.swap(true, Relaxed)
    {
        log::warn!("cannot reach the API server at {url} ({reason}), so the client asks it instead");
    }
    answer.ok()
}

async fn get(client: &Client, path: &str) -> Result<Answer, String> {
    let request = Request::get(path).body(Body::empty()).map_err(|error| error.to_string())?;
    let response = client.send(request).await.map_err(|error| describe(&error))?;
    let status = response.status().as_u16();
    let body = response.into_body().into_data_stream().map_ok(Vec::from).map_err(|error| describe(&error));
    Ok(Answer { status, body: body.boxed() })
}

/// The client's side. An agent gets only what its own service account may read, whatever the user's rights.
pub async fn answer(client: &Client, path: &str) -> Result<Answer, String> {
    if !is_for_agents(path) {
        let body = futures::stream::iter([Ok(REFUSAL.into())]).boxed();
        return Ok(Answer { status: StatusCode::FORBIDDEN.as_u16(), body });
    }
    get(client, path).await
}

fn is_for_agents(path: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|next| next.is_ascii_alphanumeric() || ".-".contains(next))
    };
    let segments: Vec<_> = path.split('?').next().unwrap_or_default().split('/').collect();
    match segments[..] {
        ["", "version"] | ["", "api", "v1", "services" | "pods" | "nodes"] => true,
        ["", "apis", "discovery.k8s.io", "v1", "endpointslices"] => true,
        ["", "api", "v1", "nodes", name] | ["", "api", "v1", "namespaces", name, "pods"] => is_name(name),
        ["", "api", "v1", "namespaces", namespace, "pods", name] => is_name(namespace) && is_name(name),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_asks_only_for_what_an_agent_may_read() {
        let allowed =
            ["/version", "/api/v1/services?&watch=true", "/api/v1/nodes/a.b", "/api/v1/namespaces/a/pods/b-1"];
        assert_eq!(allowed.map(is_for_agents), [true; 4]);
        let refused = [
            "/api/v1/secrets",
            "/api/v1/namespaces/a/pods/b/log",
            "/api/v1/nodes/a/proxy",
            "/api/v1/nodes/a%2Fproxy",
            "/api/v1/namespaces/../pods",
            "api/v1/services",
            "",
        ];
        assert_eq!(refused.map(is_for_agents), [false; 7]);
    }
}
