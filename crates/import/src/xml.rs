//! Finding things in XML by their local names, as each exporter has namespaces of its own.

use roxmltree::Node;

pub trait Element<'a>: Copy {
    fn name(self) -> &'a str;
    fn elements(self) -> impl Iterator<Item = Self>;
    /// An attribute that is not empty.
    fn get(self, name: &str) -> Option<&'a str>;
    /// Its text, trimmed, unless that is empty.
    fn content(self) -> Option<&'a str>;

    fn all(self, name: &str) -> impl Iterator<Item = Self> {
        self.elements().filter(move |it| it.name() == name)
    }

    /// Follows a path such as `os/type`.
    fn find(self, path: &str) -> Option<Self> {
        (path.split('/')).try_fold(self, |parent, name| parent.all(name).next())
    }

    fn text_at(self, path: &str) -> Option<&'a str> {
        self.find(path)?.content()
    }

    fn get_at(self, path: &str, attribute: &str) -> Option<&'a str> {
        self.find(path)?.get(attribute)
    }
}

impl<'a> Element<'a> for Node<'a, 'a> {
    fn name(self) -> &'a str {
        self.tag_name().name()
    }

    fn elements(self) -> impl Iterator<Item = Self> {
        self.children().filter(Node::is_element)
    }

    fn get(self, name: &str) -> Option<&'a str> {
        let attribute = self.attributes().find(|it| it.name() == name);
        attribute.map(|it| it.value()).filter(|it| !it.is_empty())
    }

    fn content(self) -> Option<&'a str> {
        let texts = self.children().filter(Node::is_text);
        let mut texts = texts.filter_map(|it| it.text()).map(str::trim);
        texts.find(|it| !it.is_empty())
    }
}
