/* An ordered set of nodes that lie in cells. Priorities are keyed hashes, so no input can unbalance it. */

typedef struct {
    uint64_t key;
    uint32_t serial; /* orders equal keys */
    cell_id entry, children[2];
} tree_node;

static tree_node *get_node(cell_id id) { return get_cell(id); }

static int precedes(const tree_node *a, const tree_node *b)
{
    return a->key != b->key ? a->key < b->key : a->serial != b->serial ? a->serial < b->serial : a->entry < b->entry;
}

static uint32_t get_priority(cell_id id) { return hash_pair(id, 0); }

static void insert_node(cell_id *link, tree_node *node)
{
    const cell_id id = get_cell_id(node);
    while (*link && get_priority(*link) > get_priority(id)) link = &get_node(*link)->children[precedes(get_node(*link), node)];
    cell_id subtree = *link, *halves[2] = {&node->children[0], &node->children[1]};
    *link = id;
    while (subtree) { /* splits it around `node` */
        const int half = precedes(node, get_node(subtree));
        *halves[half] = subtree;
        halves[half] = &get_node(subtree)->children[1 - half];
        subtree = *halves[half];
    }
    *halves[0] = *halves[1] = 0;
}

static void remove_node(cell_id *link, const tree_node *node)
{
    while (*link != get_cell_id(node)) link = &get_node(*link)->children[precedes(get_node(*link), node)];
    cell_id halves[2] = {node->children[0], node->children[1]};
    while (halves[0] && halves[1]) { /* merges them */
        const int half = get_priority(halves[1]) > get_priority(halves[0]);
        *link = halves[half];
        link = &get_node(*link)->children[1 - half];
        halves[half] = *link;
    }
    *link = halves[0] | halves[1];
}

/* Returns the first node with a key from `low` to `high`, or the last if `is_last`; NULL if there is none. */
static const tree_node *find_node(cell_id id, uint64_t low, uint64_t high, int is_last)
{
    const tree_node *found = NULL;
    while (id) {
        const tree_node *node = get_node(id);
        if (node->key >= low && node->key <= high) found = node;
        id = node->children[found == node ? is_last : node->key < low];
    }
    return found;
}
