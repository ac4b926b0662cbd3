//! Chooses the proxy for the API server, as kubectl does.

use std::{env, net::IpAddr};

use anyhow::{Context, Result};
use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// `configured` is the kubeconfig's `proxy-url`, to which `NO_PROXY` does not apply.
pub fn choose(server: &Uri, configured: Option<&str>) -> Result<Option<Intercept>> {
    let variable = |name: &str| {
        [name.into(), name.to_lowercase()].into_iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()))
    };
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let (proxy, origin) = match (configured, variable(name)) {
        (Some(proxy), _) => (proxy.into(), "the kubeconfig's proxy-url"),
        (None, Some(proxy)) if !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) => (proxy, name),
        _ => return Ok(None),
    };
    let intercept = Matcher::builder().all(proxy).build().intercept(server);
    let is_known = |it: &Intercept| matches!(it.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
    intercept.filter(is_known).map(Some).with_context(|| format!("{origin} is no http, https or socks5 URL"))
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = format!(":{}", server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 }));
    // The matcher knows neither a port nor a star.
    let entries = no_proxy.split(',').map(str::trim);
    let entries: Vec<_> = entries
        .map(|it| it.strip_suffix(&port).unwrap_or(it).trim_matches(['[', ']']).replacen("*.", ".", 1))
        .collect();
    host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        || entries.iter().any(|entry| entry == "*")
        || Matcher::builder().all("http://proxy").no(entries.join(",")).build().intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        let is_exempt = |server: &str, list| is_exempt(&server.parse().unwrap(), list);
        for list in ["10.0.0.1", "a, 10.0.0.0/8,", "*", "10.0.0.1:6443"] {
            assert!(is_exempt("https://10.0.0.1:6443", list), "{list}");
        }
        for list in ["", ",", "10.0.0.2", "10.0.0.1:443", "example.com"] {
            assert!(!is_exempt("https://10.0.0.1:6443", list), "{list}");
        }
        for list in ["example.com", ".example.com", "*.example.com", "api.example.com:443"] {
            assert!(is_exempt("https://api.example.com", list), "{list}");
        }
        assert!(is_exempt("https://[fd00::1]:6443", "[fd00::1]:6443") && is_exempt("https://127.0.0.1:6443", ""));
    }
}
