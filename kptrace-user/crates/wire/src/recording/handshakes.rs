//! The `template` and `handshake` lines.

use std::{collections::HashMap, sync::Arc};

use model::{
    handshake::{Handshake, MAX_EVENTS, Template},
    time::Moment,
};
use serde::{Deserialize, Serialize};

use super::changes::{Base64, PacketChanges};
use crate::Frozen;

#[derive(Serialize, Deserialize)]
pub struct TemplateLine {
    number: u8,
    events: Vec<PacketChanges>,
    headers: Vec<(u16, u16)>,
}

#[derive(Serialize, Deserialize)]
pub struct HandshakeLine {
    template: u8,
    pub at: u64,
    /// Since the event before, for each but the first.
    ns: Vec<i64>,
    sequence: u32,
    numbers: Vec<u64>,
    headers: Base64,
}

/// Those that a recording has had so far, by their numbers.
#[derive(Default)]
pub struct Templates(HashMap<u8, Arc<Template>>);

impl Templates {
    /// With the line of its template, if that is new.
    pub fn write(&mut self, handshake: &Handshake) -> (Option<TemplateLine>, HandshakeLine) {
        let Handshake { template, sequence, times, numbers, headers } = handshake;
        let is_new = self.0.insert(template.number, template.clone()).is_none_or(|old| !Arc::ptr_eq(&old, template));
        let earlier = [None].into_iter().chain(template.events.iter().map(Some));
        let template_line = is_new.then(|| TemplateLine {
            number: template.number,
            events: earlier.zip(&template.events).map(|(last, next)| PacketChanges::between(last, next)).collect(),
            headers: template.headers.iter().map(|place| (place.start, place.end)).collect(),
        });
        let line = HandshakeLine {
            template: template.number,
            at: handshake.started().0,
            ns: times.windows(2).map(|pair| pair[1].0.wrapping_sub(pair[0].0) as i64).collect(),
            sequence: *sequence,
            numbers: numbers.clone(),
            headers: Base64::from_model(headers),
        };
        (template_line, line)
    }

    /// Fails with the name of a field that is absent or wrong.
    pub fn add(&mut self, TemplateLine { number, events, headers }: TemplateLine) -> Result<(), &'static str> {
        let mut sum = PacketChanges::none();
        let whole = |changes| {
            sum.add(changes);
            sum.whole()
        };
        if !(1..=MAX_EVENTS).contains(&events.len()) {
            return Err("events");
        }
        let events = events.into_iter().map(whole).collect::<Result<_, _>>()?;
        let headers = headers.into_iter().map(|(start, end)| start..end).collect();
        self.0.insert(number, Arc::new(Template { number, events, headers }));
        Ok(())
    }

    /// For when a template cannot be read, and may have taken over any number.
    pub fn forget(&mut self) {
        self.0.clear();
    }

    pub fn read(&self, line: HandshakeLine) -> Result<Handshake, &'static str> {
        let template =
            self.0.get(&line.template).filter(|it| it.events.len() == line.ns.len() + 1).ok_or("template")?;
        let (mut times, mut time) = (Vec::with_capacity(template.events.len()), line.at);
        times.extend([0].into_iter().chain(line.ns).map(|ns| {
            time = time.wrapping_add_signed(ns);
            Moment(time)
        }));
        let HandshakeLine { sequence, numbers, headers, .. } = line;
        Ok(Handshake { template: template.clone(), sequence, times, numbers, headers: headers.into_model() })
    }
}
