//! The records of `kptrace ports`.

use std::net::IpAddr;

use serde::Serialize;

use super::{Address, Family, Process, Service};

#[derive(Serialize)]
#[serde(tag = "type", rename = "port")]
pub struct Port<'a> {
    pub node: &'a str,
    pub protocol: &'a str,
    pub port: u16,
    pub last_port: Option<u16>,
    pub kind: &'a str,
    pub service: Option<Service>,
    pub listener: Option<Process>,
    pub addresses: &'a [IpAddr],
    pub families: Vec<Family>,
    pub service_port: Option<u16>,
    pub target_port: Option<u16>,
    pub node_port: Option<u16>,
    pub endpoints: Option<Vec<Address>>,
    pub serving: Vec<Serving<'a>>,
    pub target: Option<Address>,
    pub summary: &'a str,
    pub notes: Vec<Note<'a>>,
}

#[derive(Serialize)]
pub struct Serving<'a> {
    pub family: Family,
    pub handling: &'a str,
    pub addresses: &'a [IpAddr],
}

#[derive(Serialize)]
pub struct Note<'a> {
    pub code: &'a str,
    pub summary: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<&'a str>,
}
