//! The latencies as SVG: a line for each VMM.

use std::fmt::Write;

use crate::site::Vmm;

const LEFT: f64 = 70.0;
const STEP: f64 = 130.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 320.0;
const TICKS: u32 = 5;

pub struct Line {
    pub vmm: Vmm,
    /// In microseconds, from one vCPU for each core upwards.
    pub points: Vec<f64>,
}

pub fn draw(lines: &[Line]) -> String {
    let highest = lines
        .iter()
        .flat_map(|line| &line.points)
        .fold(1.0, |a, &b| b.max(a));
    let rounds = (0..9).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10f64.powi(power)));
    let tick = rounds
        .into_iter()
        .find(|tick| tick * f64::from(TICKS) >= highest)
        .unwrap();
    let x = |step: usize| LEFT + STEP * step as f64;
    let y = |time: f64| BOTTOM - (BOTTOM - TOP) * time / (tick * f64::from(TICKS));
    let text = |x: f64, y: f64, anchor: &str, colour: &str, words: &str| {
        format!(r#"<text x="{x}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
            + "\n"
    };

    let mut svg = String::from(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 640 370\" font-family=\"sans-serif\" \
         font-size=\"13\">\n<rect width=\"640\" height=\"370\" fill=\"white\"/>\n",
    );
    let steps = lines[0].points.len().max(1);
    svg += &text(
        LEFT,
        28.0,
        "start",
        "#111",
        "p99 of a request (timer, two IPIs, disk read), in µs",
    );
    svg += &text(
        x(0).midpoint(x(steps - 1)),
        BOTTOM + 40.0,
        "middle",
        "#555",
        "vCPUs for each core",
    );
    for time in (0..=TICKS).map(|index| f64::from(index) * tick) {
        _ = writeln!(
            svg,
            r##"<path d="M{LEFT} {:.0}H{}" stroke="#ddd"/>"##,
            y(time),
            x(steps - 1)
        );
        svg += &text(LEFT - 10.0, y(time) + 4.0, "end", "#555", &time.to_string());
    }
    for step in 0..steps {
        svg += &text(
            x(step),
            BOTTOM + 20.0,
            "middle",
            "#555",
            &(step + 1).to_string(),
        );
    }
    // These stay apart for readers who confuse red and green.
    for ((line, colour), row) in lines.iter().zip(["#0072b2", "#d55e00", "#b58900"]).zip(0..) {
        let places = line.points.iter().enumerate();
        let points =
            String::from_iter(places.map(|(step, &time)| format!("{},{:.0} ", x(step), y(time))));
        _ = writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>"#
        );
        let height = TOP + 4.0 + 20.0 * f64::from(row);
        svg += &text(
            x(steps - 1) + 20.0,
            height,
            "start",
            colour,
            &line.vmm.to_string(),
        );
    }
    svg + "</svg>\n"
}
