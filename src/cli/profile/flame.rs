//! A tree of calls as an SVG flame graph. It has no script; a box's tooltip has its whole name.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use stent_host::text::{printable, shorten, xml};

use super::stacks::{Layer, Node};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: f64 = 17.0;
/// Of a letter in a 12-pixel monospaced font.
const LETTER: f64 = 7.3;
const NARROWEST: f64 = 0.2;
const LEGEND: &str = "Width is the share of samples. Callers are below. Orange is the kernel, \
    green is user space, and blue is the guest.";

struct Block<'a> {
    name: &'a str,
    layer: Layer,
    depth: u32,
    /// As shares of the whole.
    start: f64,
    width: f64,
}

pub fn draw(root: &Node, title: &str, notes: &[&str]) -> String {
    let mut blocks = Vec::new();
    lay_out(root, root.weight.max(1) as f64, 0.0, 0, &mut blocks);
    let sentences = notes.iter().flat_map(|note| note.split_inclusive(". "));
    let captions = Vec::from_iter([title, LEGEND].into_iter().chain(sentences));
    let rows = blocks.iter().map(|block| block.depth + 1).max();
    let height = 3.0 * MARGIN + ROW * (captions.len() as f64 + f64::from(rows.unwrap_or(0)));

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" \
         font-family=\"monospace\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    for (line, caption) in (1..).zip(captions) {
        let (y, caption) = (ROW * f64::from(line), xml(caption));
        let weight = if line == 1 { "bold" } else { "normal" };
        svg +=
            &format!("<text x=\"{MARGIN}\" y=\"{y}\" font-weight=\"{weight}\">{caption}</text>\n");
    }
    svg.extend(blocks.iter().map(|block| block.draw(height - MARGIN)));
    svg + "</svg>\n"
}

fn lay_out<'a>(node: &'a Node, whole: f64, mut start: f64, depth: u32, all: &mut Vec<Block<'a>>) {
    for ((name, layer), child) in &node.children {
        let width = child.weight as f64 / whole;
        if width * WIDTH >= NARROWEST {
            all.push(Block {
                name,
                layer: *layer,
                depth,
                start,
                width,
            });
            lay_out(child, whole, start, depth + 1, all);
        }
        start += width;
    }
}

impl Block<'_> {
    fn draw(&self, bottom: f64) -> String {
        let span = WIDTH - 2.0 * MARGIN;
        let (x, width) = (MARGIN + span * self.start, span * self.width);
        let y = bottom - ROW * f64::from(self.depth + 1);
        let mut svg = format!(
            "<g><title>{} ({:.2}%)</title><rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" \
             height=\"{}\" fill=\"{}\" stroke=\"white\" stroke-width=\"0.4\"/>",
            xml(self.name),
            100.0 * self.width,
            ROW - 1.0,
            self.colour(),
        );
        let mut lengths = (3..=printable(self.name).chars().count().max(3)).rev();
        if let Some(letters) = lengths.find(|&letters| letters as f64 * LETTER + 4.0 <= width) {
            let label = xml(&shorten(&printable(self.name), letters));
            svg += &format!(
                "<text x=\"{:.1}\" y=\"{}\">{label}</text>",
                x + 3.0,
                y + 12.0
            );
        }
        svg + "</g>\n"
    }

    /// A name has the same shade in every graph, and neighbours mostly differ.
    fn colour(&self) -> String {
        let shade = BuildHasherDefault::<DefaultHasher>::default().hash_one(self.name) % 48;
        let [red, green, blue] = match self.layer {
            Layer::Role => [190 + shade / 2; 3],
            Layer::User => [120 + shade, 205, 130 + shade / 2],
            Layer::Kernel => [245, 150 + shade, 80 + shade / 2],
            Layer::Guest => [140, 190, 240],
        };
        format!("#{red:02x}{green:02x}{blue:02x}")
    }
}
