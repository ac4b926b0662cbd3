//! Answers scrapes. It runs as root for weeks, so it bounds the number, size and time of requests,
//! which the small HTTP server libraries do not.

use std::{io, net::SocketAddr, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};

const MAX_CLIENTS: usize = 32;
const MAX_REQUEST: u64 = 16 << 10;
/// Prometheus's own default for a scrape.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn start(address: SocketAddr, registry: Registry) -> Result<()> {
    let listener =
        std::net::TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))?;
    listener.set_nonblocking(true)?;
    log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    thread::Builder::new().name("metrics".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        if let Err(error) = runtime.and_then(|runtime| runtime.block_on(serve(listener, registry.into()))) {
            log::warn!("cannot serve metrics on {address}: {error}");
        }
    })?;
    Ok(())
}

async fn serve(listener: std::net::TcpListener, registry: Arc<Registry>) -> io::Result<()> {
    let (listener, mut clients) = (TcpListener::from_std(listener)?, JoinSet::new());
    loop {
        if clients.len() == MAX_CLIENTS {
            clients.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => _ = clients.spawn(timeout(CLIENT_PATIENCE, answer(stream, registry.clone()))),
            // Such errors pass, as when descriptors run short.
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn answer(mut stream: TcpStream, registry: Arc<Registry>) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    // Closing with the headers unread would reset the connection.
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let mut words = request.split([' ', '?']);
    let (method, mut body) = (words.next(), String::new());
    let (status, kind) = match (method, words.next()) {
        (Some("GET" | "HEAD"), Some("/metrics")) => {
            encode(&mut body, &registry).map_err(io::Error::other)?;
            ("200 OK", OPEN_METRICS)
        }
        _ => {
            body.push_str("kptrace answers only GET /metrics\n");
            ("404 Not Found", "text/plain")
        }
    };
    let (length, body) = (body.len(), if method == Some("HEAD") { "" } else { &body });
    let headers = format!("Content-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close");
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await
}
