//! Results as SVG: a row for each case, on a logarithmic axis.

use stent_bench::{Comparison, Entry, Report, Vmm, number};
use stent_host::text::{shorten, xml};

const WIDTH: f64 = 1000.0;
const MARGIN: f64 = 16.0;
const AXIS_LEFT: f64 = 240.0;
const AXIS_RIGHT: f64 = 770.0;
const TOP: f64 = 104.0;
const LINE: f64 = 15.0;
const ROW_GAP: f64 = 8.0;
const MOST_TICKS: usize = 10;
/// A saved report may hold any number.
const RANGE: [f64; 2] = [0.001, 1e10];
const GREY: &str = "#555";
const BLACK: &str = "#111";

struct Mark {
    case: String,
    vmm: Vmm,
    dot: f64,
    thick: Option<[f64; 2]>,
    thin: Option<[f64; 2]>,
    note: String,
}

struct Chart {
    title: String,
    subtitle: String,
    key: &'static str,
    marks: Vec<Mark>,
    /// Rising, and around all the marks.
    ticks: Vec<f64>,
    label: fn(f64) -> String,
    bold_tick: Option<f64>,
}

/// These stay apart for readers who confuse red and green.
fn colour(vmm: Vmm) -> &'static str {
    match vmm {
        Vmm::Stent => "#0072b2",
        Vmm::Qemu => "#d55e00",
        Vmm::Bare => "#777",
    }
}

pub fn of_report(report: &Report) -> String {
    let mark = |entry: &Entry| {
        let figures = entry.figures()?;
        let (time, exits) = (figures.nanoseconds, figures.exits_per_operation);
        let up_to = |end: Option<f64>| end.map(|end| [time.p50, end].map(|it| it.max(1.0)));
        Some(Mark {
            case: entry.case.clone(),
            vmm: entry.vmm,
            dot: time.p50.max(1.0),
            thick: up_to(time.p99),
            thin: up_to(time.p999),
            note: format!("{} ns, {exits:.2} exits", number(time.p50)),
        })
    };
    let marks: Vec<_> = report.results.iter().filter_map(mark).collect();
    let rounds = (0..=10).flat_map(|power| [1.0, 3.0].map(|it| it * 10f64.powi(power)));
    let chart = Chart {
        title: "What an operation costs".into(),
        subtitle: report.host.summary(),
        key: "The dot is p50. The bar ends at p99, and the line at p99.9.",
        ticks: ticks(rounds.collect(), extent(&marks)),
        marks,
        label: |time| match time {
            1e9.. => format!("{} s", time / 1e9),
            1e6.. => format!("{} ms", time / 1e6),
            1e3.. => format!("{} µs", time / 1e3),
            _ => format!("{time} ns"),
        },
        bold_tick: None,
    };
    chart.draw()
}

pub fn of_comparison(comparison: &Comparison, [first, second]: [&str; 2]) -> String {
    let marks = comparison.changes.iter().map(|change| Mark {
        case: change.case.clone(),
        vmm: change.vmm,
        dot: change.ratio.median,
        thick: change.ratio.interval,
        thin: None,
        note: change.ratio.to_string(),
    });
    let marks: Vec<_> = marks.collect();
    let [low, high] = extent(&marks);
    let rounds = vec![
        0.01, 0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0, 10.0, 100.0,
    ];
    let chart = Chart {
        title: "B's time over A's".into(),
        subtitle: format!("A is {first}, and B is {second}"),
        key: "Left of 1, B is faster. The bar is the 95% confidence interval.",
        ticks: ticks(rounds, [low.min(0.95), high.max(1.05)]),
        marks,
        label: |ratio| ratio.to_string(),
        bold_tick: Some(1.0),
    };
    chart.draw()
}

fn extent(marks: &[Mark]) -> [f64; 2] {
    let ends = |mark: &Mark| {
        mark.thick
            .into_iter()
            .chain(mark.thin)
            .flatten()
            .chain([mark.dot])
    };
    let values = marks.iter().flat_map(ends);
    let widen = |[low, high]: [f64; 2], value: f64| [low.min(value), high.max(value)];
    values.fold([RANGE[1], RANGE[0]], widen)
}

/// At least two of `rounds`, which reach around the extent if they can.
fn ticks(rounds: Vec<f64>, [low, high]: [f64; 2]) -> Vec<f64> {
    let first = rounds
        .partition_point(|&it| it <= low)
        .saturating_sub(1)
        .min(rounds.len() - 2);
    let last = rounds
        .partition_point(|&it| it < high)
        .clamp(first + 1, rounds.len() - 1);
    rounds[first..=last].into()
}

fn text(x: f64, y: f64, fill: &str, style: &str, words: &str) -> String {
    let words = xml(words);
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" fill=\"{fill}\" {style}>{words}</text>\n")
}

fn line([x1, x2]: [f64; 2], [y1, y2]: [f64; 2], stroke: &str, width: u8) -> String {
    format!(
        "<path d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\" stroke=\"{stroke}\" stroke-width=\"{width}\"/>\n"
    )
}

fn dot(x: f64, y: f64, fill: &str) -> String {
    format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"5\" fill=\"{fill}\" stroke=\"#fff\"/>\n")
}

impl Chart {
    fn x(&self, value: f64) -> f64 {
        let [low, high] = [self.ticks[0], self.ticks[self.ticks.len() - 1]];
        let share = (value.clamp(low, high) / low).ln() / (high / low).ln();
        AXIS_LEFT + share * (AXIS_RIGHT - AXIS_LEFT)
    }

    fn draw(&self) -> String {
        let (mut stripes, mut rows, mut y) = (String::new(), String::new(), TOP);
        for (index, marks) in self.marks.chunk_by(|a, b| a.case == b.case).enumerate() {
            let height = LINE * marks.len() as f64 + ROW_GAP;
            if index % 2 == 0 {
                stripes += &format!(
                    "<rect y=\"{y:.1}\" width=\"{WIDTH}\" height=\"{height}\" fill=\"#f4f5f7\"/>\n"
                );
            }
            rows += &text(
                MARGIN,
                y + height / 2.0 + 4.0,
                BLACK,
                "",
                &shorten(&marks[0].case, 36),
            );
            for (place, mark) in (0u32..).zip(marks) {
                rows += &self.mark(mark, y + ROW_GAP / 2.0 + LINE * (f64::from(place) + 0.5));
            }
            y += height;
        }
        if self.marks.is_empty() {
            rows = text(MARGIN, y + LINE, BLACK, "", "No case has a result.");
        }
        let height = y + 2.0 * MARGIN;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
             viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}{stripes}{}{rows}</svg>\n",
            self.heading(),
            self.axis(y)
        )
    }

    fn heading(&self) -> String {
        let bold = "font-size=\"17\" font-weight=\"bold\"";
        let mut svg = text(MARGIN, 28.0, BLACK, bold, &self.title);
        svg += &text(MARGIN, 48.0, GREY, "", &shorten(&self.subtitle, 150));
        svg += &text(MARGIN, 66.0, GREY, "", self.key);
        let vmms = [Vmm::Stent, Vmm::Bare, Vmm::Qemu].into_iter();
        let shown = vmms.filter(|&vmm| self.marks.iter().any(|mark| mark.vmm == vmm));
        for (place, vmm) in (0u32..).zip(shown) {
            let x = AXIS_RIGHT + 24.0 + 66.0 * f64::from(place);
            svg += &dot(x, 62.0, colour(vmm));
            svg += &text(x + 10.0, 66.0, BLACK, "", &vmm.to_string());
        }
        svg
    }

    fn axis(&self, bottom: f64) -> String {
        let spacing = (AXIS_RIGHT - AXIS_LEFT) / (MOST_TICKS + 2) as f64;
        let (mut svg, mut placed) = (String::new(), Vec::<f64>::new());
        for &tick in self.bold_tick.iter().chain(&self.ticks) {
            let x = self.x(tick);
            if placed.iter().all(|other| (other - x).abs() >= spacing) {
                placed.push(x);
                let stroke = if self.bold_tick == Some(tick) {
                    GREY
                } else {
                    "#d5d8dc"
                };
                svg += &line([x; 2], [TOP - 4.0, bottom + 4.0], stroke, 1);
                for y in [TOP - 10.0, bottom + 18.0] {
                    svg += &text(x, y, GREY, "text-anchor=\"middle\"", &(self.label)(tick));
                }
            }
        }
        svg
    }

    fn mark(&self, mark: &Mark, y: f64) -> String {
        let colour = colour(mark.vmm);
        let mut svg = String::new();
        for (ends, width) in [(mark.thin, 1), (mark.thick, 4)] {
            svg.extend(ends.map(|ends| line(ends.map(|it| self.x(it)), [y; 2], colour, width)));
        }
        svg += &dot(self.x(mark.dot), y, colour);
        svg + &text(
            AXIS_RIGHT + 19.0,
            y + 4.0,
            colour,
            "",
            &shorten(&mark.note, 36),
        )
    }
}
