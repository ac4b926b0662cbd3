//! Answers scrapes. It runs as root for weeks, so it bounds the number of connections and the size
//! and time of requests.

use std::{
    collections::VecDeque, convert::Infallible, future::ready, io, net::SocketAddr, sync::Arc, thread, time::Duration,
};

use anyhow::{Context, Result};
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode,
    body::Incoming,
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::{
    encoding::{prometheus_text, text as open_metrics},
    metrics::counter::Counter,
    registry::Registry,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, yield_now},
    time::sleep,
};

/// Past this many the oldest is closed, so that idle ones keep no scrape out and use up no descriptors.
pub const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST: usize = 16 << 10;
/// How long a connection may take over its next request. It is Prometheus's own limit for a scrape.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Returns the address that it listens on.
pub fn start(address: SocketAddr, mut registry: Registry) -> Result<SocketAddr> {
    let evicted = Counter::default();
    registry.register(
        "scrape_connections_evicted",
        "Connections to this server that were closed to make room",
        evicted.clone(),
    );
    let listener =
        std::net::TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    thread::Builder::new().name("metrics".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let Err(error) = runtime.and_then(|runtime| runtime.block_on(serve(listener, registry.into(), evicted)));
        log::warn!("cannot serve metrics on {address}: {error}");
    })?;
    Ok(address)
}

async fn serve(listener: std::net::TcpListener, registry: Arc<Registry>, evicted: Counter) -> io::Result<Infallible> {
    let (listener, mut connections) = (TcpListener::from_std(listener)?, VecDeque::<JoinHandle<_>>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Such errors pass, as when descriptors run short.
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().inspect(|oldest| oldest.abort());
            evicted.inc();
        }
        connections.push_back(tokio::spawn(converse(stream, registry.clone())));
        // A request that has come is answered before a burst of connections can push it out.
        yield_now().await;
    }
}

async fn converse(stream: TcpStream, registry: Arc<Registry>) -> hyper::Result<()> {
    let service = service_fn(|request| ready(Ok::<_, Infallible>(respond(&request, &registry))));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(CLIENT_PATIENCE).max_buf_size(MAX_REQUEST);
    server.serve_connection(TokioIo::new(stream), service).await
}

fn respond(request: &Request<Incoming>, registry: &Registry) -> Response<String> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) || request.uri().path() != "/metrics" {
        return response(StatusCode::NOT_FOUND, "text/plain", "kptrace answers only GET /metrics\n".into());
    }
    let mut page = String::new();
    let (kind, encoded) = match prefers_open_metrics(request.headers()) {
        true => (OPEN_METRICS, open_metrics::encode(&mut page, registry)),
        false => (prometheus_text::CONTENT_TYPE, prometheus_text::encode(&mut page, registry)),
    };
    response(if encoded.is_ok() { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }, kind, page)
}

fn response(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// Every scraper reads Prometheus's text format, so OpenMetrics is only for one that asks for it first.
fn prefers_open_metrics(headers: &HeaderMap) -> bool {
    let weight = |wanted: &str| {
        let ranges = headers.get_all(ACCEPT).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
        let weights = ranges.filter_map(|range| {
            let mut parts = range.split(';').map(str::trim);
            parts.next().filter(|kind| kind.eq_ignore_ascii_case(wanted))?;
            parts.find_map(|part| part.strip_prefix("q=")).map_or(Some(1.0), |weight| weight.parse().ok())
        });
        weights.fold(0.0, f32::max)
    };
    let open_metrics = weight("application/openmetrics-text");
    open_metrics > 0.0 && open_metrics >= weight("text/plain")
}
