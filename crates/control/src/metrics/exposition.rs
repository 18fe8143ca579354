//! Prometheus' text format, version 0.0.4, in which a family's samples must stand together.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use strum::EnumMessage;

use super::families::Family;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone, Default)]
pub struct Labels(String);

impl Labels {
    pub fn with(&self, name: &str, value: impl Display) -> Self {
        let value = stent_host::text::prometheus_label(&value.to_string());
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }
}

#[derive(Default)]
pub struct Exposition(BTreeMap<&'static str, String>);

impl Exposition {
    pub fn add(&mut self, family: Family, labels: &Labels, value: impl Display) {
        let kind = match <&str>::from(family).ends_with("_total") {
            true => "counter",
            false => "gauge",
        };
        self.line(family, kind, "", labels, value);
    }

    /// Takes each bucket's upper bound and the count up to it.
    pub fn add_histogram(
        &mut self,
        family: Family,
        labels: &Labels,
        buckets: impl Iterator<Item = (f64, u64)>,
        (count, sum): (u64, f64),
    ) {
        let bounded = buckets.map(|(bound, count)| (labels.with("le", bound), count));
        for (labels, count) in bounded.chain([(labels.with("le", "+Inf"), count)]) {
            self.line(family, "histogram", "_bucket", &labels, count);
        }
        self.line(family, "histogram", "_sum", labels, sum);
        self.line(family, "histogram", "_count", labels, count);
    }

    fn line(
        &mut self,
        family: Family,
        kind: &str,
        suffix: &str,
        labels: &Labels,
        value: impl Display,
    ) {
        let name: &str = family.into();
        let help = family.get_documentation().unwrap_or_default();
        let head = || format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        let text = self.0.entry(name).or_insert_with(head);
        _ = match labels.0.as_str() {
            "" => writeln!(text, "{name}{suffix} {value}"),
            labels => writeln!(text, "{name}{suffix}{{{labels}}} {value}"),
        };
    }

    pub fn finish(self) -> String {
        self.0.into_values().collect()
    }
}
