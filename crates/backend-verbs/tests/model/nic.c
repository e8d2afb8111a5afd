// Stands in for libibverbs: two InfiniBand NICs within one process, for one thread.
//
// Work is done as it is posted, and whatever a NIC would refuse ends the process. Each NIC has
// 255 ports, of which the first is up. It has no atomics, silently grants 32 inline bytes, and is a
// limited member of the default partition. Any file that can be mapped passes for a dma-buf.
// `nic_set_port` takes a NIC's first port down, or brings it up with another LID.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#undef ibv_query_port

#define REQUIRE(rule) ((rule) ? (void)0 : (fprintf(stderr, "nic.c: broken: %s\n", #rule), abort()))
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

enum { NICS = 2, FIRST_LID = 11, MAX_INLINE = 32, MAX_READS = 8, MAX_MESSAGE = 1 << 30 };
enum { PARTITIONS = 3, FULL_MEMBER = 0x8000, MAX_COMPLETIONS = 1024, MAX_OBJECTS = 1 << 16 };

static const uint16_t partitions[PARTITIONS] = {0x7fff, FULL_MEMBER, 0x8005};
static struct ibv_device nics[NICS] = {
    {.name = "nic0", .transport_type = IBV_TRANSPORT_IB},
    {.name = "nic1", .transport_type = IBV_TRANSPORT_IB},
};

static int is_down[NICS];
static uint16_t lids[NICS] = {FIRST_LID, FIRST_LID + 1};
// The latest context of each NIC, which gets its events, and the latest of those.
static struct ibv_context *watchers[NICS];
static enum ibv_event_type events[NICS];

struct region {
    struct ibv_mr verbs;
    unsigned rights;
    // Where the NIC finds the first byte.
    char *bytes;
};
// `sends` is how many places in the send queue come free when the entry is polled.
struct entry {
    struct ibv_wc verbs;
    unsigned sends;
};
struct queue {
    struct ibv_cq verbs;
    struct entry *entries;
    unsigned oldest, count;
    int is_armed;
};
struct pair {
    struct ibv_qp verbs;
    struct ibv_qp_attr set;
    unsigned sends, unsignalled, receives;
    uint64_t receive_id;
};

// By key and by number. Neither is used twice.
static struct region *regions[MAX_OBJECTS];
static struct pair *pairs[MAX_OBJECTS];
static unsigned objects;

static unsigned next_number(void) {
    REQUIRE(objects + 1 < MAX_OBJECTS);
    return ++objects;
}
static int nic_of(struct ibv_context *context) { return context->device - nics; }
static uint16_t lid_of(struct ibv_context *context) { return lids[nic_of(context)]; }

void nic_set_port(int nic, int is_up) {
    is_down[nic] = !is_up;
    lids[nic] += is_up * NICS;
    events[nic] = is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR;
    eventfd_write(watchers[nic]->async_fd, 1);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = events[nic_of(context)]};
    return eventfd_read(context->async_fd, &(eventfd_t){0});
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

static int allows(struct ibv_pd *domain, uint32_t key, uint64_t start, size_t len, unsigned right) {
    struct region *region = key < MAX_OBJECTS ? regions[key] : NULL;
    return region && region->verbs.pd == domain && (region->rights & right) == right &&
           start >= (uintptr_t)region->verbs.addr &&
           start + len <= (uintptr_t)region->verbs.addr + region->verbs.length;
}

static void *find(uint32_t key, uint64_t address) {
    return regions[key]->bytes + (address - (uintptr_t)regions[key]->verbs.addr);
}

static void complete(struct ibv_cq *verbs, struct ibv_wc completion, unsigned sends) {
    struct queue *queue = (struct queue *)verbs;
    REQUIRE(queue->count < (unsigned)verbs->cqe);
    queue->entries[(queue->oldest + queue->count++) % verbs->cqe] =
        (struct entry){completion, sends};
    if (queue->is_armed) eventfd_write(verbs->channel->fd, 1);
    queue->is_armed = 0;
}

static int poll_queue(struct ibv_cq *verbs, int room, struct ibv_wc *completions) {
    struct queue *queue = (struct queue *)verbs;
    int count = 0;
    for (; queue->count > 0 && count < room; queue->count--) {
        struct entry *entry = &queue->entries[queue->oldest++ % verbs->cqe];
        // As with mlx5, a destroyed pair takes its completions with it.
        if (!pairs[entry->verbs.qp_num]) continue;
        pairs[entry->verbs.qp_num]->sends -= entry->sends;
        completions[count++] = entry->verbs;
    }
    return count;
}

static int arm_queue(struct ibv_cq *queue, int solicited_only) {
    ((struct queue *)queue)->is_armed = !solicited_only;
    return 0;
}

static enum ibv_wc_status perform(struct pair *near, struct ibv_send_wr *work) {
    struct pair *far = pairs[near->set.dest_qp_num];
    struct ibv_sge *local = work->sg_list;
    int is_read = work->opcode == IBV_WR_RDMA_READ, is_inline = work->send_flags & IBV_SEND_INLINE;
    unsigned right = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    REQUIRE(is_read || work->opcode == IBV_WR_RDMA_WRITE ||
            work->opcode == IBV_WR_RDMA_WRITE_WITH_IMM);
    REQUIRE(work->num_sge == 1 && local->length > 0 && local->length <= MAX_MESSAGE);
    REQUIRE(!is_inline || (!is_read && local->length <= near->set.cap.max_inline_data));
    if (near->verbs.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
    unsigned local_right = is_read ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (!is_inline && !allows(near->verbs.pd, local->lkey, local->addr, local->length, local_right))
        return IBV_WC_LOC_PROT_ERR;
    if (!far || far->verbs.state == IBV_QPS_ERR) return IBV_WC_RETRY_EXC_ERR;
    if (is_down[nic_of(near->verbs.context)] || is_down[nic_of(far->verbs.context)])
        return IBV_WC_RETRY_EXC_ERR;

    REQUIRE(near->verbs.state == IBV_QPS_RTS && far->verbs.state >= IBV_QPS_RTR);
    REQUIRE(near->set.ah_attr.dlid == lid_of(far->verbs.context) && !near->set.ah_attr.is_global);
    REQUIRE((partitions[near->set.pkey_index] & partitions[far->set.pkey_index]) > FULL_MEMBER);
    REQUIRE(near->set.sq_psn == far->set.rq_psn && near->set.path_mtu == far->set.path_mtu);
    REQUIRE(near->set.max_rd_atomic > 0 && near->set.max_rd_atomic <= far->set.max_dest_rd_atomic);
    REQUIRE(far->set.qp_access_flags & right);
    if (!allows(far->verbs.pd, work->wr.rdma.rkey, work->wr.rdma.remote_addr, local->length, right))
        return IBV_WC_REM_ACCESS_ERR;
    void *ends[] = {is_inline ? (void *)local->addr : find(local->lkey, local->addr),
                    find(work->wr.rdma.rkey, work->wr.rdma.remote_addr)};
    memmove(ends[!is_read], ends[is_read], local->length);
    if (work->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        REQUIRE(far->receives-- > 0);
        struct ibv_wc notice = {.wr_id = far->receive_id,
                                .qp_num = far->verbs.qp_num,
                                .wc_flags = IBV_WC_WITH_IMM,
                                .imm_data = work->imm_data};
        complete(far->verbs.recv_cq, notice, 0);
    }
    return IBV_WC_SUCCESS;
}

static int post_sends(struct ibv_qp *verbs, struct ibv_send_wr *work, struct ibv_send_wr **bad) {
    for (struct pair *pair = (struct pair *)verbs; work; work = work->next) {
        REQUIRE(pair->sends++ < pair->set.cap.max_send_wr);
        pair->unsignalled++;
        struct ibv_wc done = {
            .wr_id = work->wr_id, .qp_num = verbs->qp_num, .status = perform(pair, work)};
        if (done.status != IBV_WC_SUCCESS)
            verbs->state = IBV_QPS_ERR;
        else if (!(work->send_flags & IBV_SEND_SIGNALED))
            continue;
        complete(verbs->send_cq, done, pair->unsignalled);
        pair->unsignalled = 0;
    }
    return 0;
}

static int post_receives(struct ibv_qp *verbs, struct ibv_recv_wr *work, struct ibv_recv_wr **bad) {
    for (struct pair *pair = (struct pair *)verbs; work; work = work->next) {
        REQUIRE(verbs->state != IBV_QPS_RESET && pair->receives++ < pair->set.cap.max_recv_wr);
        pair->receive_id = work->wr_id;
    }
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&nics[0], &nics[1], NULL};
    *count = NICS;
    return list;
}

const char *ibv_get_device_name(struct ibv_device *nic) { return nic->name; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "a request has failed"; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

struct ibv_context *ibv_open_device(struct ibv_device *nic) {
    struct ibv_context_ops calls = {.poll_cq = poll_queue,
                                    .req_notify_cq = arm_queue,
                                    .post_send = post_sends,
                                    .post_recv = post_receives};
    return watchers[nic - nics] = NEW(struct ibv_context, .device = nic, .cmd_fd = eventfd(0, 0),
                                      .async_fd = eventfd(0, 0), .ops = calls);
}

int ibv_close_device(struct ibv_context *context) {
    return close(context->cmd_fd) | close(context->async_fd);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){.phys_port_cnt = 255,
                                       .max_cqe = MAX_COMPLETIONS,
                                       .max_qp = MAX_OBJECTS,
                                       .max_qp_rd_atom = MAX_READS,
                                       .max_qp_init_rd_atom = MAX_READS};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *state) {
    int is_up = port == 1 && !is_down[nic_of(context)];
    *(struct ibv_port_attr *)state =
        (struct ibv_port_attr){.state = is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                               .link_layer = IBV_LINK_LAYER_INFINIBAND,
                               .lid = lid_of(context),
                               .active_mtu = IBV_MTU_4096,
                               .max_msg_sz = MAX_MESSAGE,
                               .gid_tbl_len = 8,
                               .pkey_tbl_len = PARTITIONS,
                               .active_width = 2,
                               .active_speed = 128};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    *gid =
        index ? (union ibv_gid){0} : (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1 + nic_of(context)}};
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    *key = htobe16(partitions[index]);
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    return NEW(struct ibv_pd, .context = context);
}
int ibv_dealloc_pd(struct ibv_pd *domain) { return 0; }

static struct ibv_mr *enrol(struct ibv_pd *domain, void *bytes, size_t len, uint64_t iova,
                            unsigned rights) {
    if (rights & IBV_ACCESS_REMOTE_ATOMIC) return errno = EOPNOTSUPP, NULL;
    REQUIRE(!(rights & IBV_ACCESS_REMOTE_WRITE) || rights & IBV_ACCESS_LOCAL_WRITE);
    unsigned key = next_number();
    struct ibv_mr verbs = {.pd = domain, .addr = (void *)iova, .length = len, .lkey = key, .rkey = key};
    regions[key] = NEW(struct region, verbs, rights, bytes);
    return &regions[key]->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t len, uint64_t iova,
                                unsigned rights) {
    return enrol(domain, start, len, iova, rights);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t iova,
                                 int file, int rights) {
    REQUIRE(offset % getpagesize() == iova % getpagesize());
    void *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    return bytes == MAP_FAILED ? NULL : enrol(domain, bytes, len, iova, rights);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    regions[region->lkey] = NULL;
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    return NEW(struct ibv_comp_channel, .context = context, .fd = eventfd(0, 0));
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **context) {
    return eventfd_read(channel->fd, &(eventfd_t){0});
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    REQUIRE(entries <= MAX_COMPLETIONS);
    struct ibv_cq queue = {.context = context, .channel = channel, .cqe = entries};
    return &NEW(struct queue, queue, calloc(entries, sizeof(struct entry)))->verbs;
}

int ibv_destroy_cq(struct ibv_cq *queue) {
    free(((struct queue *)queue)->entries);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wish) {
    // A queue pair pins its queues.
    struct rlimit memlock;
    if (getrlimit(RLIMIT_MEMLOCK, &memlock) || memlock.rlim_cur == 0) return errno = ENOMEM, NULL;
    if (wish->cap.max_inline_data > MAX_INLINE) wish->cap.max_inline_data = MAX_INLINE;
    struct ibv_qp pair = {.context = domain->context,
                          .pd = domain,
                          .qp_num = next_number(),
                          .qp_type = wish->qp_type,
                          .send_cq = wish->send_cq,
                          .recv_cq = wish->recv_cq};
    pairs[pair.qp_num] = NEW(struct pair, pair, {.cap = wish->cap});
    return &pairs[pair.qp_num]->verbs;
}

int ibv_query_qp(struct ibv_qp *pair, struct ibv_qp_attr *set, int mask,
                 struct ibv_qp_init_attr *granted) {
    *set = ((struct pair *)pair)->set;
    granted->cap = set->cap;
    return 0;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *change, int mask) {
    struct ibv_qp_attr *set = &((struct pair *)pair)->set;
#define TAKE(flag, field) (REQUIRE(mask & IBV_QP_##flag), set->field = change->field)
    REQUIRE(change->qp_state == IBV_QPS_ERR || change->qp_state == pair->state + 1);
    if (change->qp_state == IBV_QPS_INIT) {
        TAKE(PKEY_INDEX, pkey_index), TAKE(PORT, port_num), TAKE(ACCESS_FLAGS, qp_access_flags);
    } else if (change->qp_state == IBV_QPS_RTR) {
        TAKE(AV, ah_attr), TAKE(PATH_MTU, path_mtu), TAKE(DEST_QPN, dest_qp_num),
            TAKE(RQ_PSN, rq_psn);
        TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic), TAKE(MIN_RNR_TIMER, min_rnr_timer);
        REQUIRE(!(set->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC));
        REQUIRE(set->ah_attr.port_num == set->port_num && set->max_dest_rd_atomic <= MAX_READS);
    } else if (change->qp_state == IBV_QPS_RTS) {
        TAKE(SQ_PSN, sq_psn), TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic), TAKE(TIMEOUT, timeout);
        TAKE(RETRY_CNT, retry_cnt), TAKE(RNR_RETRY, rnr_retry);
        REQUIRE(set->sq_psn < 1 << 24 && set->max_rd_atomic <= MAX_READS);
    }
    pair->state = change->qp_state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *pair) {
    pairs[pair->qp_num] = NULL;
    return 0;
}
