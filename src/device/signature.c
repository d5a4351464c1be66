/* A small tokenizer reads the kernels' signatures. It skips comments but does not preprocess, so a kernel
 * cannot be declared by a macro or inside #if. */
#include "device/signature.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

static const char DIALECT[] = {
#include "dialect.kernel.inc"
    0};

struct source_token {
    const char *text;
    int length; /* 0 at the end of the source */
};

static bool is_word(char c) { return isalnum((unsigned char)c) || c == '_'; }

static bool token_is(struct source_token token, const char *word) {
    return strlen(word) == (size_t)token.length && strncmp(token.text, word, token.length) == 0;
}

static const char *skip_blanks(const char *at) {
    for (;;) {
        if (isspace((unsigned char)*at)) {
            at++;
        } else if (strncmp(at, "//", 2) == 0) {
            at += strcspn(at, "\n");
        } else if (strncmp(at, "/*", 2) == 0) {
            const char *end = strstr(at + 2, "*/");
            at = end ? end + 2 : at + strlen(at);
        } else {
            return at;
        }
    }
}

/* A token is a word or any one other character. */
static struct source_token next_token(const char **at) {
    const char *start = skip_blanks(*at), *end = start;
    while (is_word(*end)) end++;
    if (end == start && *end) end++;
    *at = end;
    return (struct source_token){start, (int)(end - start)};
}

static bool names_dtype(struct source_token word, gsync_dtype *dtype) {
    static const char *const C_NAMES[DTYPE_COUNT] = {
        [GSYNC_F32] = "float", [GSYNC_F64] = "double", [GSYNC_I32] = "int"};
    for (int d = 0; d < DTYPE_COUNT; d++)
        if (token_is(word, gsync_dtype_name(d)) || (C_NAMES[d] && token_is(word, C_NAMES[d]))) {
            *dtype = d;
            return true;
        }
    return false;
}

static bool append_to_type(struct kernel_parameter *parameter, struct source_token token) {
    if (token_is(token, "*")) parameter->is_pointer = true;
    if (token_is(token, "const") && !parameter->is_pointer) parameter->is_const = true;
    if (names_dtype(token, &parameter->dtype)) parameter->has_dtype = true;
    size_t used = strlen(parameter->type), room = PARAMETER_TYPE_MAX - used;
    return (size_t)snprintf(parameter->type + used, room, "%s%.*s", used ? " " : "", token.length,
                            token.text) < room;
}

static bool copy_name(struct source_token token, char name[KERNEL_NAME_MAX]) {
    return is_word(*token.text) &&
           snprintf(name, KERNEL_NAME_MAX, "%.*s", token.length, token.text) < KERNEL_NAME_MAX;
}

/* Reads up to and including the comma or parenthesis that ends the parameter, which it leaves in *end. */
static bool parse_parameter(const char **at, struct kernel_parameter *parameter, struct source_token *end) {
    struct source_token last = next_token(at);
    for (*end = next_token(at); !token_is(*end, ",") && !token_is(*end, ")"); *end = next_token(at)) {
        if (end->length == 0 || !append_to_type(parameter, last)) return false;
        last = *end;
    }
    if (strstr(parameter->type, "unsigned") || strstr(parameter->type, "long")) parameter->has_dtype = false;
    return copy_name(last, parameter->name) && (parameter->is_pointer || parameter->has_dtype);
}

static gsync_status parse_kernel(const char **at, struct kernel_signature *signature) {
    memset(signature, 0, sizeof *signature);
    struct source_token end;
    if (!token_is(next_token(at), "(") || !copy_name(next_token(at), signature->name) ||
        !token_is(end = next_token(at), ","))
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "a kernel must begin KERNEL(name, parameters), with a name of under %d characters",
                    KERNEL_NAME_MAX);
    while (token_is(end, ",")) {
        if (signature->parameter_count == GSYNC_MAX_ARGUMENTS)
            return FAIL(GSYNC_ERR_ARGUMENT, "kernel %s has more than %d parameters", signature->name,
                        GSYNC_MAX_ARGUMENTS);
        if (!parse_parameter(at, &signature->parameters[signature->parameter_count++], &end))
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "parameter %d of kernel %s must be a GLOBAL pointer or a scalar such as f32 or u64, "
                        "with a name",
                        signature->parameter_count, signature->name);
    }
    return GSYNC_OK;
}

static bool find_kernel(const char **at) {
    for (struct source_token token; (token = next_token(at)).length;)
        if (token_is(token, "KERNEL")) return true;
    return false;
}

gsync_status kernel_signatures_parse(const char *source, struct kernel_signature **signatures, int *count) {
    int found = 0;
    for (const char *at = source; find_kernel(&at);) found++;
    if (found == 0) return FAIL(GSYNC_ERR_ARGUMENT, "the source declares no KERNEL(name, parameters)");
    struct kernel_signature *parsed = malloc(found * sizeof *parsed);
    if (!parsed) return FAIL_MEMORY("a program");
    int done = 0;
    for (const char *at = source; find_kernel(&at);) {
        gsync_status status = parse_kernel(&at, &parsed[done++]);
        if (status == GSYNC_OK) continue;
        free(parsed);
        return status;
    }
    *signatures = parsed;
    *count = done;
    return GSYNC_OK;
}

/* A pointer is passed as a handle and an offset, because the host cannot form a pointer into an OpenCL
 * buffer. */
static void write_entry(FILE *out, gsync_device_backend backend, const struct kernel_signature *kernel) {
    bool host = backend == GSYNC_DEVICE_HOST;
    fprintf(out, "ENTRY(%s", kernel->name);
    for (int i = 0; i < kernel->parameter_count && !host; i++) {
        if (kernel->parameters[i].is_pointer) fprintf(out, ", GLOBAL u8 *a%d, u64 offset%d", i, i);
        else fprintf(out, ", %s a%d", kernel->parameters[i].type, i);
    }
    fprintf(out, ") { ENTER(%s", kernel->name);
    for (int i = 0; i < kernel->parameter_count; i++) {
        const char *type = kernel->parameters[i].type;
        bool pointer = kernel->parameters[i].is_pointer;
        if (host && pointer) fprintf(out, ", POINTER(%d)", i);
        else if (host) fprintf(out, ", SCALAR(%s, %d)", type, i);
        else if (pointer) fprintf(out, ", (%s)(a%d + offset%d)", type, i, i);
        else fprintf(out, ", a%d", i);
    }
    fputs("); }\n", out);
}

int source_first_line(void) {
    int line = 3; /* after an empty line and the #line */
    for (const char *at = DIALECT; *at; at++) line += *at == '\n';
    return line;
}

gsync_status source_translate(gsync_device_backend backend, const char *source,
                              const struct kernel_signature *signatures, int count, char **text) {
    char *whole = NULL;
    size_t length;
    FILE *out = open_memstream(&whole, &length);
    if (!out) return FAIL_MEMORY("a program");
    fprintf(out, "%s\n#line 1 \"kernel\"\n%s\n#line 1 \"entry points\"\n", DIALECT, source);
    for (int k = 0; k < count; k++) write_entry(out, backend, &signatures[k]);
    bool failed = ferror(out);
    if (fclose(out) != 0 || failed) {
        free(whole);
        return FAIL_MEMORY("a program");
    }
    *text = whole;
    return GSYNC_OK;
}
